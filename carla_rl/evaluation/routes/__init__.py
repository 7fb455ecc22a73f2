"""Evaluation on routes with scenarios.

`plan` lists the drives, `dispatcher` hands them to `workers`, and each worker runs `driving`. `journal` keeps what is
finished. `events`, `scoring` and `bench2drive` judge one drive; `by_scenario`, `tables` and `results_file` report all.
"""
