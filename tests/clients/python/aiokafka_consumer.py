"""Prints the committed records of partition 0 with aiokafka: BOOTSTRAP TOPIC FIRST_OFFSET LAST_OFFSET"""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer, TopicPartition

from lines import Record, print_record


async def consume(bootstrap: str, topic: str, first: int, last: int) -> None:
    async with AIOKafkaConsumer(bootstrap_servers=bootstrap, isolation_level="read_committed") as consumer:
        partition = TopicPartition(topic, 0)
        consumer.assign([partition])
        consumer.seek(partition, first)
        async for message in consumer:
            print_record(0, message.offset, Record(message.timestamp, message.key, message.headers, message.value))
            if message.offset >= last:
                return


if __name__ == "__main__":
    bootstrap, topic, first, last = sys.argv[1:]
    asyncio.run(consume(bootstrap, topic, int(first), int(last)))
