// Numbers and times as text, and back. Times are in UTC, as in the commands.

export const NONE = "–";

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
const ABOUT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 2 });
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
/** @type {[string, number][]} */
const SPANS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
/** @type {[string[], number][]} As the commands have them. */
const TIME_UNITS = [
  [["ms"], 1],
  [["s", "sec", "second", "seconds"], 1000],
  [["m", "min", "minute", "minutes"], 60_000],
  [["h", "hour", "hours"], 3_600_000],
  [["d", "day", "days"], 86_400_000],
  [["w", "week", "weeks"], 7 * 86_400_000],
  [["y", "year", "years"], 365.25 * 86_400_000],
];
/** @type {[string[], number][]} */
const SIZE_UNITS = SIZES.map((unit, power) => [[unit], 1024 ** power]);

/** @type {(number: number | null) => string} */
export const count = (number) => (number === null ? NONE : WHOLE.format(number));

/** @type {(text: string) => string} Takes the commas out of numbers that are written as `count` writes them. */
const ungrouped = (text) => text.replace(/(?<![\d,.])\d{1,3}(,\d{3})+(?![\d,])/g, (one) => one.replaceAll(",", ""));

/**
 * What was typed in the field with this label, such as `1,485`. A blank gives null.
 * @type {(text: string, label: string) => number | null}
 */
export function wholeNumber(text, label) {
  const digits = ungrouped(text.trim());
  if (digits === "") return null;
  if (/^\d+$/.test(digits) && Number.isSafeInteger(Number(digits))) return Number(digits);
  throw new Error(`${label} must be a whole number, such as 12 or 1,200.`);
}

/** @type {(number: number) => string} */
export const rough = (number) => (number >= 100 ? WHOLE : SHORT).format(number);

/** @type {(number: number, noun: string) => string} */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(amount: number) => string} */
export const dollars = (amount) => (amount > 0 && amount < 0.005 ? "< $0.01" : CENTS.format(amount));

/** @type {(amount: number) => string} For a forecast, whose further digits change from one second to the next. */
export const aboutDollars = (amount) => (amount < 10 ? dollars(amount) : `about $${ABOUT.format(amount)}`);

/** @type {(size: number) => string} */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), SIZES.length - 1);
  return `${(power === 0 ? count : rough)(size / 1024 ** power)} ${SIZES[power]}`;
}

/**
 * Its two largest units, such as `3d 4h`.
 * @type {(seconds: number | null) => string}
 */
export function span(seconds) {
  if (seconds === null) return NONE;
  const at = SPANS.findIndex(([, unit]) => seconds >= unit);
  if (at < 0) return seconds === 0 ? "0s" : `${Math.round(seconds * 1000)}ms`;
  const [[name, unit], next] = [SPANS[at], SPANS[at + 1]];
  const [whole, rest] = [Math.floor(seconds / unit), next ? Math.floor((seconds % unit) / next[1]) : 0];
  return `${count(whole)}${name}${rest > 0 && whole < 100 ? ` ${rest}${next[0]}` : ""}`;
}

/**
 * With every unit, such as `1d 45m`, for a setting or a field, where rounding would change what is meant.
 * @type {(ms: number) => string}
 */
export function exactSpan(ms) {
  const parts = [];
  for (const [name, seconds] of [...SPANS, /** @type {const} */ (["ms", 0.001])]) {
    if (ms >= seconds * 1000) parts.push(`${Math.floor(ms / (seconds * 1000))}${name}`);
    ms %= seconds * 1000;
  }
  return parts.join(" ") || "0s";
}

/** @type {(typed: string) => string} Lag and retention are printed as spans with no sign, which a place needs. */
export const signedSpan = (typed) => (/^[\d,]+(ms|[smhd])( \d+(ms|[smh]))*$/.test(typed) ? `-${typed}` : typed);

/** @type {(timeMs: number) => string} */
export function time(timeMs) {
  if (timeMs < 0) return NONE;
  const date = new Date(timeMs);
  return date.getUTCFullYear() <= 9999 ? date.toISOString().slice(0, 23).replace("T", " ") : `@${timeMs}`;
}

/** @type {(usage: Usage) => string} */
export function retention({ compacts, retention_ms: ms, retention_bytes: size }) {
  if (ms === undefined || size === undefined) return NONE;
  const limits = [
    compacts && "latest per key",
    ms !== null && exactSpan(ms),
    size !== null && `${bytes(size)} a partition`,
  ];
  return limits.filter(Boolean).join(", ") || "for ever";
}

/**
 * A setting's value as Kafka has it, from one that may have units: `14d`, `1d 12h`, `2 weeks`, `10GiB`.
 * @type {(name: string, typed: string) => string}
 */
export function plainValue(name, typed) {
  const text = ungrouped(typed);
  const units = name.endsWith(".ms") ? TIME_UNITS : name.endsWith(".bytes") ? SIZE_UNITS : null;
  if (units === null || /^-?\d*$/.test(text.trim())) return text.trim();
  const parts = text.trim().split(/(?<=[a-z])\s*(?=\d)/i);
  const amounts = parts.map((part) => {
    const [, number, unit = ""] = /^(\d+(?:\.\d+)?) ?([a-z]+)$/i.exec(part) ?? [];
    return Number(number) * (units.find(([names]) => names.includes(unit))?.[1] ?? NaN);
  });
  const total = Math.round(amounts.reduce((sum, amount) => sum + amount));
  if (Number.isSafeInteger(total)) return String(total);
  throw new Error(`Give a number and a unit, which is one of ${units.map(([names]) => names[0]).join(", ")}.`);
}

/**
 * A value in a unit that people read, or nothing.
 * @type {(name: string, value: string) => string}
 */
export function gloss(name, value) {
  const number = Number(value);
  if (!/\.(ms|bytes)$/.test(name)) return "";
  if (number >= 2 ** 63 || (number === -1 && name.startsWith("retention."))) return "no limit";
  if (!(number > 0)) return "";
  return name.endsWith(".ms") ? exactSpan(number) : bytes(number);
}
