"""Table in, table out: what turns a source's rows into finished events. pipeline.py has their order."""
