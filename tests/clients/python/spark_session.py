"""Starts a small local Spark session that listens only on loopback and keeps its files in the working directory."""

import os
from pathlib import Path

from pyspark.sql import SparkSession


def session(more_settings: dict[str, str]) -> SparkSession:
    settings = {
        "spark.driver.extraJavaOptions": f"-XX:TieredStopAtLevel=1 -Djava.io.tmpdir={Path.cwd()}",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master("local[2]").config(map=settings | more_settings).getOrCreate()


def iceberg_session(more_settings: dict[str, str]) -> SparkSession:
    """Adds Iceberg's jars and the Kafka source, from the folder that the rig names."""
    return session({"spark.driver.extraClassPath": f"{os.environ['ICEBERG_JARS']}/*"} | more_settings)
