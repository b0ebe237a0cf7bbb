"""`podium monitor`: `log_reader` reads the prediction log, `drift` and `grading` analyse it for `report`."""
