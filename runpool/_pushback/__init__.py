"""What to do when a server pushes back: `outage.py` is the rule, and `tuner.py` finds the limit."""
