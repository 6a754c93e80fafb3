"""What each kind of call asks of the scheduler. `loop.Job` is their interface."""
