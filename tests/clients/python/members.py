"""Runs consumer group members with one of the Python libraries. ../README.md describes their options and output.

members.py confluent|kafka-python|aiokafka BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [OPTION=VALUE]...
"""

import os
import sys
import threading
from importlib import import_module

from lines import parse_settings
from membership import Member, input_ended

MODULES = {"confluent": "member_confluent", "kafka-python": "member_kafka_python", "aiokafka": "member_aiokafka"}


def is_supported(library: str, options: dict[str, str], name: str) -> bool:
    match library, name, options[name]:
        case (_, "protocol", "eager") | ("confluent", "protocol", "cooperative" | "consumer"):
            return True
        case ("confluent", "instance", _) | ("confluent", "regex", "true"):
            return True
        case "confluent", "assignor", _:
            return options["protocol"] == "consumer"
    return False


def exit_on_failure(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    os._exit(1)


def main() -> None:
    library, bootstrap, topic, groups, *pairs = sys.argv[1:]
    options = {"protocol": "eager"} | parse_settings(pairs)
    for name, value in options.items():
        if not is_supported(library, options, name):
            sys.exit(f"unsupported with {library}: {name}={value}")
    run = import_module(MODULES[library]).run
    members = [
        Member(bootstrap, topic, group, number, options)
        for group, count in (text.rsplit(":", 1) for text in groups.split(","))
        for number in range(int(count))
    ]

    threading.excepthook = exit_on_failure
    threads = [threading.Thread(target=run, args=[member], daemon=True) for member in members]
    for thread in threads:
        thread.start()
    sys.stdin.read()
    input_ended.set()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
