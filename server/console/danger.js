// The overview's list of the groups in danger. It says that there are none only of what it can see.

import { call, messageOf } from "./api.js";
import { h, redraw } from "./dom.js";
import { plural } from "./format.js";
import { groupColumns, needsAttention, omissions } from "./groups.js";
import { table } from "./table.js";
import { noneVisible, user } from "./user.js";
import { watch } from "./watch.js";
import { empty, section } from "./widgets.js";

/**
 * It fills itself later, since reports on groups can take long, or fail, and the rest is worth seeing meanwhile.
 * @param {Visit} visit
 * @param {() => number | null} total How many groups the cluster has, if the user may know.
 * @returns {HTMLElement}
 */
export function dangerSection(visit, total) {
  const [gaps, body] = [h("div"), h("div", {}, empty("Looking at the groups…"))];
  /** @type {Group[]} */
  let groups = [];
  const unseen = () => (user.limited ? Math.max((total() ?? 0) - groups.length, 0) : 0);

  /** @returns {Child} */
  function none() {
    if (groups.length === 0) return empty(noneVisible("consumer groups"));
    const link = h("a", { href: "#/groups" }, `See ${plural(groups.length, "group")}`);
    if (groups.every((group) => group.is_all_hidden)) return empty("Whether any is in danger is hidden from you.", link);
    const isPartial = unseen() > 0 || groups.some((group) => group.hidden_topics > 0);
    const subject = isPartial ? "In the groups and topics that you may see, none" : "None";
    return empty(`${subject} has lost a record, and none is nearer to retention's edge than to the head.`, link);
  }

  const endangered = table(visit, { name: "groups", columns: groupColumns(), none });

  /** @type {(loaded: Group[]) => void} */
  function draw(loaded) {
    groups = loaded;
    redraw(gaps, omissions(groups, unseen()));
    endangered.show(groups.filter(needsAttention));
    if (!body.contains(endangered.element)) body.replaceChildren(endangered.element);
  }

  const load = () => call("GET", "v1/groups?brief=true", visit);
  watch(visit, load, draw, (error) => body.replaceChildren(empty(messageOf(error))));
  return section("Groups in danger", gaps, body);
}
