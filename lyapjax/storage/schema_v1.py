"""The names under which format 1 stores the leaves of a checkpoint.

The keys are attribute paths, and follow the code. The values are part of the format and never
change. A leaf without an entry cannot be stored or loaded, so a rename cannot lose data silently.
"""

_SPECTRUM_NAMES = {
    "status_code": "status_code",
    "exponents": "exponents",
    "error": "error",
    "running": "running",
    "running_times": "running_times",
    "duration": "duration",
    "transient": "transient",
    "members": "members",
    "verdict_code": "verdict_code",
    "partial_sum_error": "partial_sum_error",
    "reason_code": "reason_code",
}
_CELL_OUTPUT_NAMES = {"values": "values", "time": "time"}
_RESUME_STATE_NAMES = {
    "weights": "weights",
    "solver_settings": "tuning",
    "start_time": "origin",
    "orbit.point.state": "orbit.point.state",
    "orbit.point.tangents": "orbit.point.tangents",
    "orbit.point.step_size": "orbit.point.step_size",
    "orbit.point.stepper_state.sides": "orbit.point.memo.sides",
    "orbit.point.stepper_state.event_counter": "orbit.point.memo.streak",
    "orbit.point.stepper_state.bracket.trial_size": "orbit.point.memo.search.aim",
    "orbit.point.stepper_state.bracket.lower": "orbit.point.memo.search.short",
    "orbit.point.stepper_state.bracket.upper": "orbit.point.memo.search.long",
    "orbit.point.stepper_state.modes": "orbit.point.memo.modes",
    "orbit.t0": "orbit.t0",
    "orbit.clock": "orbit.clock",
    "orbit.clock_compensation": "orbit.clock_error",
    "orbit.previous_step_count": "orbit.earlier_steps",
    "orbit.step_count": "orbit.steps",
    "orbit.elapsed": "orbit.ticks",
    "orbit.growth": "orbit.growth",
    "orbit.rank_deficient_count": "orbit.unresolved",
    "orbit.compensation.elapsed": "orbit.spilt.0",
    "orbit.compensation.growth": "orbit.spilt.1",
    "orbit.monitor.half_step_elapsed": "orbit.watch.rehearsed_ticks",
    "orbit.monitor.half_step_growth": "orbit.watch.rehearsed_growth",
    "orbit.monitor.elapsed": "orbit.watch.ticks",
    "orbit.monitor.discrepancy": "orbit.watch.discrepancy",
    "orbit.monitor.reference_state": "orbit.watch.anchor",
    "orbit.monitor.growth": "orbit.watch.growth",
    "orbit.monitor.has_spurious_cycle": "orbit.watch.is_trapped",
    "orbit.failure": "orbit.failure",
    "orbit.schedule.qr_interval": "orbit.pace.stride",
    "orbit.schedule.cycle_count": "orbit.pace.cycles",
    "orbit.schedule.countdown": "orbit.pace.countdown",
    "orbit.has_tiny_state": "orbit.has_tiny_state",
    "series.times": "series.times",
    "series.growth": "series.growth",
    "series.rank_deficient_count": "series.unresolved",
    "series.step_count": "series.steps",
}
STORED_NAMES = _SPECTRUM_NAMES | _CELL_OUTPUT_NAMES | _RESUME_STATE_NAMES
