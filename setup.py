"""``mhc_compile/passes`` is a symbolic link, which archives and some checkouts lose. So the build names its target."""

from setuptools import find_namespace_packages, setup

setup(
    packages=sorted({*find_namespace_packages(include=["mhc_compile", "mhc_compile.*"]), "mhc_compile.passes"}),
    package_dir={"mhc_compile": "mhc_compile", "mhc_compile.passes": "passes"},
)
