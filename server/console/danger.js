// The overview's list of the groups that have lost records or may soon lose some. It reports that no group is in danger
// only for the groups and topics that the user may see.

import { callApi, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { groupColumns, needsAttention, hiddenWarning } from "./groups.js";
import { table } from "./table.js";
import { noneVisible, user } from "./user.js";
import { keepRefreshed } from "./watch.js";
import { emptyState, section } from "./widgets.js";

/**
 * Returns the section at once and fills it in later. The report on groups can be slow or fail, and that must not hold
 * up the rest of the overview.
 * @param {PageContext} context
 * @param {() => number | null} totalGroups How many groups the cluster has, if the user may know.
 * @returns {HTMLElement}
 */
export function dangerSection(context, totalGroups) {
  const [warnings, body] = [h("div"), h("div", {}, emptyState("Looking at the groups…"))];
  /** @type {Group[]} */
  let groups = [];
  const hiddenGroupCount = () => (user.limited ? Math.max((totalGroups() ?? 0) - groups.length, 0) : 0);

  /** @returns {Child} */
  function whenEmpty() {
    if (groups.length === 0) return emptyState(noneVisible("consumer groups"));
    const link = h("a", { href: "#/groups" }, `See ${plural(groups.length, "group")}`);
    if (groups.every((group) => group.is_all_hidden))
      return emptyState("Whether any is in danger is hidden from you.", link);
    const isPartial = hiddenGroupCount() > 0 || groups.some((group) => group.hidden_topics > 0);
    const subject = isPartial ? "In the groups and topics that you may see, none" : "None";
    return emptyState(`${subject} has lost a record, and none is nearer to retention's edge than to the head.`, link);
  }

  const endangered = table(context, { name: "groups", columns: groupColumns(), whenEmpty });

  /** @type {(loaded: Group[]) => void} */
  function draw(loaded) {
    groups = loaded;
    redraw(warnings, hiddenWarning(groups, hiddenGroupCount()));
    endangered.show(groups.filter(needsAttention));
    if (!body.contains(endangered.element)) body.replaceChildren(endangered.element);
  }

  const load = () => callApi("GET", "v1/groups?brief=true", context);
  keepRefreshed(context, load, draw, (error) => body.replaceChildren(emptyState(messageOf(error))));
  return section("Groups in danger", warnings, body);
}
