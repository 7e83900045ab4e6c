"""Estimate a run's memory, time and data rates without running it, on a machine with no GPU."""

from vlp.plan.planner import Plan, Planner, plan

__all__ = ["Plan", "Planner", "plan"]
