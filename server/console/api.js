// Calls the HTTP API of the node that served the page. URLs are relative, so a proxy may serve the console under any
// path.

import { reportConnectionStatus } from "./connection-status.js";

/** When a request has had no answer for this long, the page says that it is still waiting. */
const SLOW_MS = 5000;
/**
 * A request is aborted after this long, because a connection can die silently. Searches and previews that are sent with
 * a body have no timeout, since they may read a whole topic.
 */
const TIMEOUT_MS = 120_000;
/** The schema registry has errors of its own form, which get these codes by their status. */
const REGISTRY_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json";
/** @type {Record<number, string>} */
const REGISTRY_CODES = { 403: "denied", 404: "no_such_subject" };

/** A failed request. `code` is the API's error code, or "unreachable" if no answer came from the node. */
export class ApiError extends Error {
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
 * A template tag that URL-encodes each interpolated value.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 * @returns {string}
 */
export function url(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/**
 * Sends a request and returns its JSON response. A failure throws an `ApiError`. If a request that changes something
 * gets no answer, the error's message says that the outcome is unknown.
 * @template Result
 * @param {string} method
 * @param {string} path
 * @param {{body?: object, signal?: AbortSignal, headers?: Record<string, string>}} [options]
 * @returns {Promise<Result>}
 */
export async function callApi(method, path, { body, signal, headers } = {}) {
  const isChange =
    method !== "GET" &&
    !/\/(search|preview)$|[?&]dry_run=true/.test(path) &&
    !(body && "dry_run" in body && body.dry_run);
  const retryAdvice = headers?.["idempotency-key"]
    ? "sending it again from this form is safe"
    : "look before you try again";
  const unknownOutcome = isChange ? `, so this may or may not have been done; ${retryAdvice}` : "";
  const request = new AbortController();
  const slowMessage = `The node has not answered yet. Still waiting${isChange ? ", and the change may still be made" : ""}.`;
  const timers = [setTimeout(() => reportConnectionStatus(request, slowMessage, true), SLOW_MS)];
  if (isChange || method === "GET") timers.push(setTimeout(() => request.abort(), TIMEOUT_MS));
  let response, text;
  try {
    headers = { ...headers, ...(body && { "content-type": "application/json" }) };
    const combinedSignal = AbortSignal.any(signal ? [signal, request.signal] : [request.signal]);
    response = await fetch(path, { method, signal: combinedSignal, headers, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("unreachable", `the node does not answer${unknownOutcome}`);
  } finally {
    timers.forEach(clearTimeout);
    reportConnectionStatus(request, null);
  }
  if (response.ok) return JSON.parse(text || "null");
  if (response.headers.get("content-type") === REGISTRY_MEDIA_TYPE) {
    throw new ApiError(REGISTRY_CODES[response.status] ?? "registry", JSON.parse(text).message);
  }
  if (response.headers.get("content-type") !== "application/problem+json") {
    throw new ApiError(
      "unreachable",
      `something between here and the node answered ${response.status}${unknownOutcome}`,
    );
  }
  const { code, detail } = JSON.parse(text);
  throw new ApiError(code, detail);
}

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
