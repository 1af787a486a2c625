"""Schedules runs on local workers or a Dask cluster."""
