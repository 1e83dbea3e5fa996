"""Lowers the GPU programs on Paddle's CPU build, then prices them or replays them in PyTorch."""
