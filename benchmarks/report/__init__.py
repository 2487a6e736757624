"""Everything that is derived from saved results: tables, targets, plots and the docs page."""
