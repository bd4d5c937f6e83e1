// The page of one subject: its versions, the schema of one of them, and the differences between any two.

import { ApiError, callApi, url } from "./api.js";
import { diffElements, diffLines } from "./diff.js";
import { h, redraw } from "./dom.js";
import { NONE, formatCount, plural } from "./format.js";
import { indentJson } from "./payload.js";
import { subjectLink, updateUrlParams } from "./route.js";
import { typeName } from "./subjects.js";
import { numberColumn, table } from "./table.js";
import { badge, emptyState, field, heading, section, select, tile } from "./widgets.js";

/** @type {(context: PageContext, name: string) => Promise<Child>} */
export async function subjectPage(context, name) {
  /** @type {[SubjectVersion[], {compatibilityLevel: string}]} */
  const [versions, { compatibilityLevel }] = await Promise.all([
    fetchVersions(context, name),
    callApi("GET", url`registry/config/${name}?defaultToGlobal=true`, context),
  ]);
  const latest = versions.find((version) => !version.deleted);
  const deletedCount = versions.filter((version) => version.deleted).length;
  const tiles = h(
    "dl",
    { class: "tiles" },
    tile("Latest version", latest ? String(latest.version) : NONE, latest && `schema id ${latest.id}`),
    tile("Versions", formatCount(versions.length - deletedCount), deletedCount > 0 && `and ${deletedCount} deleted`),
    tile("Compatibility", levelName(compatibilityLevel), "required of a new version"),
  );
  const rows = table(context, { name: "versions", columns: versionColumns(versions), whenEmpty: () => null });
  rows.show(versions);
  return [
    heading(h("bdi", {}, name), latest ? typeName(latest) : "This subject has been deleted"),
    tiles,
    schemaSection(context, versions, latest ?? versions[0]),
    section("Versions", rows.element),
  ];
}

/**
 * Returns a subject's versions, newest first, including those that have been soft-deleted.
 * @type {(context: PageContext, name: string) => Promise<SubjectVersion[]>}
 */
async function fetchVersions(context, name) {
  // The first request is for its error, which says whether the subject is missing or the user may not read it.
  await callApi("GET", url`registry/subjects/${name}/versions/latest?deleted=true`, context);
  /** @type {SubjectVersion[]} */
  const withPrefix = await callApi("GET", url`registry/schemas?subjectPrefix=${name}&deleted=true`, context);
  const versions = withPrefix.filter(({ subject }) => subject === name);
  if (versions.length === 0) throw new ApiError("no_such_subject", "the subject has just been deleted");
  return versions.sort((a, b) => b.version - a.version);
}

/**
 * Turns `FULL_TRANSITIVE` into `Full, transitive`.
 * @type {(level: string) => string}
 */
const levelName = (level) => level[0] + level.slice(1).toLowerCase().replace("_", ", ");

/**
 * Links to another view of the schema, which is above the link and may be out of sight.
 * @type {(href: string, text: string) => HTMLElement}
 */
const schemaLink = (href, text) => h("a", { href, onclick: () => scrollTo(0, 0) }, text);

/** @type {(versions: SubjectVersion[]) => Column<SubjectVersion>[]} */
function versionColumns(versions) {
  const earlier = new Map(versions.map((version, at) => [version, versions.at(at + 1)]));
  /** @type {(version: SubjectVersion) => Child} */
  const link = ({ subject, version, deleted }) => [
    schemaLink(subjectLink(subject, { version: String(version) }), `Version ${version}`),
    deleted && [" ", badge("deleted")],
  ];
  /** @type {(version: SubjectVersion) => Child} */
  function changesLink(row) {
    const [version, compare] = [String(row.version), String(earlier.get(row)?.version ?? "")];
    return compare ? schemaLink(subjectLink(row.subject, { version, compare }), `Since ${compare}`) : NONE;
  }
  return [
    { title: "Version", value: ({ version }) => version, cell: link },
    numberColumn("Schema id", ({ id }) => id, String),
    { title: "Type", value: typeName, cell: typeName, style: "minor" },
    { title: "References", cell: referenceLinks, style: "name" },
    { title: "Changes", cell: changesLink },
  ];
}

/** @type {(version: SubjectVersion) => Child} */
function referenceLinks({ references = [] }) {
  const links = references.map(({ name, subject, version }) => {
    const href = subjectLink(subject, { version: String(version) });
    return h("a", { class: "below", href, title: name }, h("bdi", {}, subject), `, version ${version}`);
  });
  return links.length > 0 ? links : NONE;
}

/**
 * Shows the version that the URL names, or its differences from another, with the controls that choose them.
 * @type {(context: PageContext, versions: SubjectVersion[], latest: SubjectVersion) => HTMLElement}
 */
function schemaSection({ params }, versions, latest) {
  const byNumber = new Map(versions.map((version) => [String(version.version), version]));
  /** @type {[string, string][]} */
  const options = [...byNumber].map(([number, { deleted }]) => [number, deleted ? `${number}, deleted` : number]);
  const [shownNumber, comparedNumber] = [params.get("version") ?? String(latest.version), params.get("compare") ?? ""];
  const missing = [shownNumber, comparedNumber].find((number) => number && !byNumber.has(number));
  if (missing) throw new ApiError("no_such_version", `the subject has no version ${missing}`);
  const shown = select(options, shownNumber, { onchange: change });
  const compared = select([["", "Nothing"], ...options], comparedNumber, { onchange: change });
  const body = h("div");

  /** @returns {void} */
  function change() {
    updateUrlParams({ version: shown.value, compare: compared.value }, "pushState");
    draw();
  }

  /** @returns {void} */
  function draw() {
    const [version, other] = [byNumber.get(shown.value) ?? latest, byNumber.get(compared.value)];
    redraw(body, other ? differences(other, version) : h("pre", { class: "card schema" }, prettySchema(version)));
  }

  draw();
  const choosers = [field("Version", shown), versions.length > 1 && field("Compare with", compared)];
  return section("Schema", h("div", { class: "row choosers" }, choosers), body);
}

/**
 * The registry returns Protobuf already laid out, and the other types as JSON on one line.
 * @type {(version: SubjectVersion) => Child}
 */
const prettySchema = ({ schemaType, schema }) => (schemaType === "PROTOBUF" ? schema : indentJson(schema, Infinity));

/**
 * Returns the lines to compare. They include the references, because two versions may differ in nothing else.
 * @type {(version: SubjectVersion) => string[]}
 */
const linesOf = (version) => [
  ...(version.references ?? []).map(({ name, subject, version }) => `// ${name} is ${subject}, version ${version}`),
  ...(h("pre", {}, prettySchema(version)).textContent ?? "").trimEnd().split("\n"),
];

/** @type {(before: SubjectVersion, after: SubjectVersion) => Child} */
function differences(before, after) {
  const lines = diffLines(linesOf(before), linesOf(after));
  const [added, removed] = ["added", "removed"].map((kind) => lines.filter(({ change }) => change === kind).length);
  if (added + removed === 0) return emptyState(`Versions ${before.version} and ${after.version} have the same text.`);
  const counts = `${plural(added, "line")} added and ${formatCount(removed)} removed`;
  return [
    h("pre", { class: "card schema diff" }, diffElements(lines)),
    h("p", { class: "note" }, `From version ${before.version} to version ${after.version}: ${counts}.`),
  ];
}
