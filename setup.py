"""Metadata lives in pyproject.toml; this puts task_configs/ into the wheel without a copy."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ernie_mt", "ernie_mt.*"]), "ernie_mt.task_configs"],
    package_dir={"ernie_mt.task_configs": "task_configs"},
    package_data={"ernie_mt.task_configs": ["*.json"]},
)
