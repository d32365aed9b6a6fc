"""Hand the facts in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

# No section acts as a default, so that [extras] holds the extras alone.
settings = ConfigParser(default_section="")
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
project = settings["DEFAULT"]
extras = {name: value.split() for name, value in settings["extras"].items()}

setup(
    author=project["author"],
    license_expression=project["license"],
    keywords=project["keywords"].split(),
    install_requires=project["requirements"].split(),
    extras_require={**extras, "all": [item for extra in extras.values() for item in extra]},
)
