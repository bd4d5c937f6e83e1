// The list of the schema registry's subjects, and the links to them from a topic's page.

import { callApi, url } from "./api.js";
import { h, redraw } from "./dom.js";
import { NONE, formatCount, plural } from "./format.js";
import { absoluteUrl, subjectLink } from "./route.js";
import { numberColumn, table } from "./table.js";
import { noneVisible } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { badge, command, emptyState, heading } from "./widgets.js";

/**
 * A subject has no latest version if it is soft-deleted, or if the user may describe it but not read it.
 * @typedef {{name: string, isDeleted: boolean, latest: SubjectVersion | undefined}} Subject
 */

/** @type {Record<string, string>} */
const TYPE_NAMES = { AVRO: "Avro", PROTOBUF: "Protobuf", JSON: "JSON Schema" };

/** @type {(version: SubjectVersion) => string} */
export const typeName = ({ schemaType = "AVRO" }) => TYPE_NAMES[schemaType] ?? schemaType;

/** @type {(name: string) => HTMLElement} */
const link = (name) => h("a", { href: subjectLink(name) }, h("bdi", {}, name));

/** @type {Column<Subject>[]} */
const COLUMNS = [
  {
    title: "Subject",
    value: ({ name }) => name,
    cell: ({ name, isDeleted }) => [link(name), isDeleted && [" ", badge("deleted")]],
    style: "name",
  },
  {
    title: "Type",
    value: ({ latest }) => (latest ? typeName(latest) : null),
    cell: ({ latest }) => (latest ? typeName(latest) : NONE),
  },
  numberColumn("Latest version", ({ latest }) => latest?.version ?? null, String),
  numberColumn("Schema id", ({ latest }) => latest?.id ?? null, String, { style: "minor" }),
];

/** @type {(context: PageContext) => Promise<Child>} */
export async function subjectsPage(context) {
  const subtitle = h("span");
  const whenEmpty = () =>
    emptyState(
      noneVisible("subjects"),
      h("p", {}, "A serializer registers its own schemas, if you give it this URL as the registry's:"),
      command(absoluteUrl("registry")),
    );
  const rows = table(context, { name: "subjects", columns: COLUMNS, whenEmpty, filterText: ({ name }) => name });

  /** @type {() => Promise<[string[], string[], SubjectVersion[]]>} */
  const load = () =>
    Promise.all([
      callApi("GET", "registry/subjects?deleted=true", context),
      callApi("GET", "registry/subjects", context),
      callApi("GET", "registry/schemas?latestOnly=true", context),
    ]);
  await keepRefreshed(context, load, ([names, liveNames, versions]) => {
    const [live, latest] = [new Set(liveNames), new Map(versions.map((version) => [version.subject, version]))];
    const deletedCount = names.length - live.size;
    redraw(subtitle, plural(live.size, "subject"), deletedCount > 0 && ` · ${formatCount(deletedCount)} deleted`);
    rows.show(names.map((name) => ({ name, isDeleted: !live.has(name), latest: latest.get(name) })));
  });
  return [heading("Schemas", subtitle), rows.element];
}

/**
 * Returns an element that will have links to the subjects which serializers name after a topic: `TOPIC-key`,
 * `TOPIC-value`, and `TOPIC-` with a record's name. It stays empty if there are none, or if they cannot be loaded.
 * @type {(context: PageContext, topic: string) => HTMLElement}
 */
export function subjectLinksOfTopic(context, topic) {
  const [links, prefix] = [h("span", { class: "wraps" }), `${topic}-`];
  /** @type {(names: string[]) => void} */
  function draw(names) {
    // A record's name has no hyphen, so `orders-eu-value` belongs to another topic than `orders`.
    const own = names.filter((name) => !name.slice(prefix.length).includes("-"));
    redraw(
      links,
      own.map((name, at) => [at === 0 ? " · Schemas: " : ", ", link(name)]),
    );
  }
  callApi("GET", url`registry/subjects?subjectPrefix=${prefix}`, context).then(draw, () => {});
  return links;
}
