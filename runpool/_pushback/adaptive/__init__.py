"""How an `Adaptive` finds its limit and its pace, from run times, refusals and quotas."""
