// Formats and parses numbers, sizes, durations and times. Times are in UTC, as on the command line.

export const NONE = "–";

const WHOLE_NUMBER = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const THREE_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const CENTS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
const TWO_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 2 });
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
/** @type {[string, number][]} */
const DURATION_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
/**
 * The spellings of each unit of time that the command line accepts, and the unit's length in milliseconds.
 * @type {[string[], number][]}
 */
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
export const formatCount = (number) => (number === null ? NONE : WHOLE_NUMBER.format(number));

/** @type {(ratio: number | null) => string} */
export const formatRatio = (ratio) => (ratio === null ? NONE : ratio.toFixed(3));

/**
 * Removes the thousands separators from numbers that are written as `formatCount` writes them.
 * @type {(text: string) => string}
 */
const withoutSeparators = (text) =>
  text.replace(/(?<![\d,.])\d{1,3}(,\d{3})+(?![\d,])/g, (number) => number.replaceAll(",", ""));

/**
 * Parses a field's text, such as `1,485`. Returns null if it is blank, and throws an error that names `label` if it is
 * not a whole number.
 * @type {(text: string, label: string) => number | null}
 */
export function parseWholeNumber(text, label) {
  const digits = withoutSeparators(text.trim());
  if (digits === "") return null;
  if (/^\d+$/.test(digits) && Number.isSafeInteger(Number(digits))) return Number(digits);
  throw new Error(`${label} must be a whole number, such as 12 or 1,200.`);
}

/**
 * Rounds to three significant digits, or to a whole number from 100 up.
 * @type {(number: number) => string}
 */
export const formatRounded = (number) => (number >= 100 ? WHOLE_NUMBER : THREE_DIGITS).format(number);

/** @type {(number: number, noun: string) => string} */
export const plural = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @type {(amount: number) => string} */
export const formatDollars = (amount) => (amount > 0 && amount < 0.005 ? "< $0.01" : CENTS.format(amount));

/**
 * Rounds a forecast of $10 or more to two significant digits, since the others change from one second to the next.
 * @type {(amount: number) => string}
 */
export const formatForecast = (amount) => (amount < 10 ? formatDollars(amount) : `about $${TWO_DIGITS.format(amount)}`);

/** @type {(size: number) => string} */
export function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), SIZES.length - 1);
  return `${(power === 0 ? formatCount : formatRounded)(size / 1024 ** power)} ${SIZES[power]}`;
}

/**
 * Formats a duration in at most its two largest units, such as `3d 4h`.
 * @type {(seconds: number | null) => string}
 */
export function formatDuration(seconds) {
  if (seconds === null) return NONE;
  const index = DURATION_UNITS.findIndex(([, unit]) => seconds >= unit);
  if (index < 0) return seconds === 0 ? "0s" : `${Math.round(seconds * 1000)}ms`;
  const [[name, unit], next] = [DURATION_UNITS[index], DURATION_UNITS[index + 1]];
  const [whole, remainder] = [Math.floor(seconds / unit), next ? Math.floor((seconds % unit) / next[1]) : 0];
  return `${formatCount(whole)}${name}${remainder > 0 && whole < 100 ? ` ${remainder}${next[0]}` : ""}`;
}

/**
 * Formats a duration without rounding, such as `1d 45m`. Settings and form fields need this, because rounding would
 * change their value.
 * @type {(ms: number) => string}
 */
export function formatExactDuration(ms) {
  const parts = [];
  for (const [name, seconds] of [...DURATION_UNITS, /** @type {const} */ (["ms", 0.001])]) {
    if (ms >= seconds * 1000) parts.push(`${Math.floor(ms / (seconds * 1000))}${name}`);
    ms %= seconds * 1000;
  }
  return parts.join(" ") || "0s";
}

/**
 * Puts a minus sign before a bare duration. The console prints lag and retention without a sign, but the API needs one
 * to read a duration as a time before now.
 * @type {(typed: string) => string}
 */
export const asRelativeTime = (typed) => (/^[\d,]+(ms|[smhd])( \d+(ms|[smh]))*$/.test(typed) ? `-${typed}` : typed);

/**
 * Formats a timestamp as `2026-01-31 08:00:00.000`, or as `@MILLISECONDS` if it is after the year 9999.
 * @type {(timeMs: number) => string}
 */
export function formatTime(timeMs) {
  if (timeMs < 0) return NONE;
  const date = new Date(timeMs);
  return date.getUTCFullYear() <= 9999 ? date.toISOString().slice(0, 23).replace("T", " ") : `@${timeMs}`;
}

/** @type {(usage: TopicUsage) => string} */
export function formatRetention({ compacts, retention_ms: ms, retention_bytes: size }) {
  if (ms === undefined || size === undefined) return NONE;
  const limits = [
    compacts && "latest per key",
    ms !== null && formatExactDuration(ms),
    size !== null && `${formatBytes(size)} a partition`,
  ];
  return limits.filter(Boolean).join(", ") || "for ever";
}

/**
 * Converts a typed setting to the value that Kafka expects. A duration or a size may have units, as in `14d`, `1d 12h`,
 * `2 weeks` or `10GiB`.
 * @type {(name: string, typed: string) => string}
 */
export function parseSetting(name, typed) {
  const text = withoutSeparators(typed);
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
 * Formats a setting that is a duration or a size in readable units. Returns "" if the value has no such form.
 * @type {(name: string, value: string) => string}
 */
export function formatSetting(name, value) {
  const number = Number(value);
  if (!/\.(ms|bytes)$/.test(name)) return "";
  if (number >= 2 ** 63 || (number === -1 && name.startsWith("retention."))) return "no limit";
  if (!(number > 0)) return "";
  return name.endsWith(".ms") ? formatExactDuration(number) : formatBytes(number);
}
