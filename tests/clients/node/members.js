// Runs consumer group members with kafkajs: BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [protocol=eager]
// ../README.md describes their output.
"use strict";

const { setTimeout: sleep } = require("node:timers/promises");
const { Kafka, logLevel } = require("kafkajs");
const ConsumerGroup = require("kafkajs/src/consumer/consumerGroup");

const BACKOFF_MS = 200;

// A fetch from one broker can rejoin the group while another broker's batches are in flight, and no public API tells
// those batches from the new generation's. So each batch gets a method that says whether its generation has ended.
const fetchBatches = ConsumerGroup.prototype.fetch;
ConsumerGroup.prototype.fetch = async function (nodeId) {
  const offsets = this.offsetManager;
  const batches = await fetchBatches.call(this, nodeId);
  return batches.map((batch) => Object.assign(batch, { outlivedGeneration: () => this.offsetManager !== offsets }));
};

function offsetRanges(messages) {
  const ranges = [];
  for (const offset of messages.map((message) => Number(message.offset))) {
    if (ranges.at(-1)?.end === offset) {
      ranges.at(-1).end++;
    } else {
      ranges.push({ first: offset, end: offset + 1 });
    }
  }
  return ranges;
}

// A batch whose commit fails stays unresolved, so it is fetched and committed again if the partition is still ours.
async function handle(group, { batch, commitOffsetsIfNecessary, resolveOffset }) {
  if (batch.outlivedGeneration()) return;
  const { topic, partition } = batch;
  const ranges = offsetRanges(batch.messages);
  const print = (event) =>
    ranges.forEach(({ first, end }) => console.log([event, group, topic, partition, first, end].join("\t")));
  print("read");
  const { end } = ranges.at(-1);
  try {
    // This always sends the offsets that it is given, whereas consumer.commitOffsets can succeed without sending them.
    await commitOffsetsIfNecessary({ topics: [{ topic, partitions: [{ partition, offset: String(end) }] }] });
  } catch (error) {
    console.error(`${group}: commit failed: ${error}`);
    throw error;
  }
  print("committed");
  if (!batch.outlivedGeneration()) resolveOffset(String(end - 1));
}

function newConsumer(brokers, group) {
  const retry = { initialRetryTime: 100, maxRetryTime: 500, retries: 3, restartOnFailure: async () => false };
  const logCreator = () => (entry) => console.error(`${group}: ${entry.log.message} ${entry.log.error ?? ""}`);
  const kafka = new Kafka({ brokers, retry, logCreator, logLevel: logLevel.WARN, requestTimeout: 10_000 });
  return kafka.consumer({
    groupId: group,
    retry,
    sessionTimeout: 10_000,
    heartbeatInterval: 1000,
    rebalanceTimeout: 30_000,
    metadataMaxAge: 2000,
    maxWaitTimeInMs: 500,
    maxBytes: 2 << 20,
    allowAutoTopicCreation: false,
  });
}

// kafkajs restarts a consumer after only some kinds of crash, so this loop replaces the consumer after every crash.
async function member(brokers, topic, group, inputEnded) {
  for (let ended = false; !ended; ) {
    const consumer = newConsumer(brokers, group);
    const crashed = new Promise((resolve) => consumer.on(consumer.events.CRASH, () => resolve(false)));
    try {
      await consumer.connect();
      await consumer.subscribe({ topics: [topic], fromBeginning: true });
      await consumer.run({ autoCommit: false, eachBatchAutoResolve: false, eachBatch: (it) => handle(group, it) });
      await Promise.race([inputEnded, crashed]);
    } catch (error) {
      console.error(`${group}: starting failed: ${error}`);
    }
    await consumer.disconnect().catch((error) => console.error(`${group}: leaving failed: ${error}`));
    ended = await Promise.race([inputEnded, sleep(BACKOFF_MS, false)]);
  }
}

async function main([bootstrap, topic, groups = "", ...options]) {
  const counts = groups.split(",").map((text) => /^(.+):(\d+)$/.exec(text));
  if (counts.includes(null) || options.some((option) => option !== "protocol=eager")) {
    console.error("usage: BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [protocol=eager]");
    process.exit(1);
  }
  const inputEnded = new Promise((resolve) => process.stdin.on("end", () => resolve(true)).resume());
  const members = counts.flatMap(([, group, count]) => Array(Number(count)).fill(group));
  await Promise.all(members.map((group) => member(bootstrap.split(","), topic, group, inputEnded)));
  // Exit explicitly once stdout is flushed, because a crashed consumer can leave sockets and timers behind.
  process.stdout.write("", () => process.exit(0));
}

main(process.argv.slice(2));
