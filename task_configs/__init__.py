"""The shipped task groups, installed as `ernie_mt.task_configs`."""
