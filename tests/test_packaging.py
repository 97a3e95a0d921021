"""What setup.cfg puts in a wheel, against the files that are there."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_packages_is_installed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")

    def folder(package):
        return ROOT / package.replace("specjax_launch", "launch").replace(".", "/")

    shipped = {
        f for name in config["options"]["packages"].split() for f in folder(name).glob("*.py")
    }
    for name, patterns in config["options.package_data"].items():
        shipped |= {file for pattern in patterns.split(", ") for file in folder(name).glob(pattern)}
    present = {
        file
        for name in ("specjax", "retention", "launch")
        for file in (ROOT / name).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert present - shipped == set()
