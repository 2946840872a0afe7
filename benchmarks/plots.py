"""Charts for the docs. They need matplotlib."""

from contextlib import contextmanager


@contextmanager
def _chart(path, width):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, 3.2), layout="constrained")
    yield figure.subplots()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def best_so_far(path, curves, measure):
    with _chart(path, 6) as axes:
        for name, curve in curves.items():
            axes.plot(range(1, len(curve) + 1), curve, label=name)
        axes.set(xlabel="trials", ylabel=measure, xlim=(1, None))
        axes.set_ylim(bottom=max(0.6, axes.get_ylim()[0]))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")


def speeds(path, times):
    """`times` holds each rival's, by workload."""
    rivals = list(next(iter(times.values())))
    with _chart(path, 8) as axes:
        for n, rival in enumerate(rivals):
            places = [place + (n + 0.5 - len(rivals) / 2) / (len(rivals) + 1) for place in range(len(times))]
            heights = [row["eager"] / row[rival] for row in times.values()]
            axes.bar_label(axes.bar(places, heights, 1 / (len(rivals) + 1), label=rival), fmt="%.1f", fontsize=8)
        axes.set(ylabel="speed over eager's", xticks=range(len(times)), xticklabels=list(times))
        axes.margins(y=0.25)
        axes.legend(loc="upper center", ncols=len(rivals), frameon=False)
