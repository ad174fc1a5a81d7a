// Numbers and times as people read them.

const NONE = "–";
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const count = (n) => (n == null ? NONE : n < 0.05 ? "0" : n < 1 ? n.toFixed(1) : short.format(n));
export const exact = (n) => whole.format(n);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (n, noun) => `${exact(n)} ${noun}${n === 1 ? "" : "s"}`;
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export function bytes(n) {
  if (!n) return NONE;
  const power = Math.min(4, Math.floor(Math.log10(n) / 3));
  return `${Number((n / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  const units = [[31557600, "years"], [86400, "days"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];
  const [size, unit] = units.find(([size]) => seconds >= (size > 1 ? 2 * size : size)) ?? units.at(-1);
  return `${Number((seconds / size).toFixed(seconds / size < 10 ? 1 : 0))} ${unit}`;
}

/** The date and the time of day, in UTC. */
export function moment(ms) {
  const date = new Date(ms ?? NaN);
  if (Number.isNaN(date.getTime())) return ["", NONE];
  const [day, time] = date.toISOString().split("T");
  return [day, time.slice(0, 8)];
}
