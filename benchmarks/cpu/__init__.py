"""Speed on a processor, beside other compilers."""
