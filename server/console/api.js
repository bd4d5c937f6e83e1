// Calls the node that served the page. URLs are relative, so a proxy may put it under any path.

import { report } from "./trouble.js";

/** After this long without an answer, the user is told. */
const SLOW_MS = 5000;
/** A connection can die without a word. Searches and previews have no such limit, since they may read a whole topic. */
const TIMEOUT_MS = 120_000;

export class Problem extends Error {
  /**
   * @param {string} code
   * @param {string} detail
   */
  constructor(code, detail) {
    super(detail.charAt(0).toUpperCase() + detail.slice(1) + (/[.?]$/.test(detail) ? "" : "."));
    this.code = code;
  }
}

/**
 * A template tag that escapes each value.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 * @returns {string}
 */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/**
 * @template Answer
 * @param {string} method
 * @param {string} path
 * @param {{body?: object, signal?: AbortSignal, headers?: Record<string, string>}} [options]
 * @returns {Promise<Answer>}
 */
export async function call(method, path, { body, signal, headers } = {}) {
  const isChange =
    method !== "GET" &&
    !/\/(search|preview)$|[?&]dry_run=true/.test(path) &&
    !(body && "dry_run" in body && body.dry_run);
  const retry = headers?.["idempotency-key"] ? "sending it again from this form is safe" : "look before you try again";
  const doubt = isChange ? `, so this may or may not have been done; ${retry}` : "";
  const request = new AbortController();
  const silence = `The node has not answered yet. Still waiting${isChange ? ", and the change may still be made" : ""}.`;
  const timers = [setTimeout(() => report(request, silence, true), SLOW_MS)];
  if (isChange || method === "GET") timers.push(setTimeout(() => request.abort(), TIMEOUT_MS));
  let response, text;
  try {
    headers = { ...headers, ...(body && { "content-type": "application/json" }) };
    const either = AbortSignal.any(signal ? [signal, request.signal] : [request.signal]);
    response = await fetch(path, { method, signal: either, headers, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new Problem("unreachable", `the node does not answer${doubt}`);
  } finally {
    timers.forEach(clearTimeout);
    report(request, null);
  }
  if (response.ok) return JSON.parse(text || "null");
  if (response.headers.get("content-type") !== "application/problem+json") {
    throw new Problem("unreachable", `something between here and the node answered ${response.status}${doubt}`);
  }
  const { code, detail } = JSON.parse(text);
  throw new Problem(code, detail);
}

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
