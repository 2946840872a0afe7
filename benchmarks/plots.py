"""Charts for the docs. They need matplotlib."""


def best_so_far(path, curves, measure):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(range(1, len(curve) + 1), curve, label=name)
    axes.set(xlabel="trials", ylabel=measure, xlim=(1, None))
    axes.set_ylim(bottom=max(0.6, axes.get_ylim()[0]))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
