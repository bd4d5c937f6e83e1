// Prints the committed records of partition 0 with kafkajs: BOOTSTRAP TOPIC FIRST_OFFSET LAST_OFFSET
// It registers no codec, so it has only gzip. ../README.md describes the lines that it prints.
"use strict";

const { randomUUID } = require("node:crypto");
const { Kafka, logLevel } = require("kafkajs");

function line({ offset, timestamp, key, headers, value }) {
  // kafkajs gathers the values of a repeated header in an array.
  const pairs = Object.entries(headers).flatMap(([name, values]) =>
    [values].flat().map((each) => `${name}=${each ?? "NULL"}`),
  );
  return [0, offset, timestamp, key ?? "NULL", pairs.join(","), value ?? "NULL"].join("\t") + "\n";
}

async function main([bootstrap, topic, first, last]) {
  const logCreator = () => (entry) => console.error(`${entry.log.message} ${entry.log.error ?? ""}`);
  const kafka = new Kafka({ brokers: [bootstrap], logCreator, logLevel: logLevel.WARN });
  // kafkajs reads only as a member of a group.
  const consumer = kafka.consumer({ groupId: randomUUID() });
  consumer.on(consumer.events.CRASH, () => process.exit(1));
  await consumer.connect();
  await consumer.subscribe({ topics: [topic], fromBeginning: true });
  const running = consumer.run({
    autoCommit: false,
    eachBatch: async ({ batch: { messages } }) => {
      const isLast = messages.some((message) => Number(message.offset) >= Number(last));
      process.stdout.write(messages.map(line).join(""), () => isLast && process.exit(0));
    },
  });
  consumer.seek({ topic, partition: 0, offset: first });
  await running;
}

main(process.argv.slice(2));
