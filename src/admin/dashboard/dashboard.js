// The dashboard. Whatever comes from the API enters the page as text, never as markup.

/** @typedef {'allowed' | 'held' | 'refused' | 'would_refuse'} Outcome */
/** @typedef {{key: string, fingerprint: string, refused: number, seconds_ago: number, banned_for: number}} RefusedKey */
/** @typedef {{name: string, description: string, most_refused: RefusedKey[], site_bans: Ban[]} & Record<Outcome, number>} Rule */
/** @typedef {{address: string, seconds: number}} Ban */
/** @typedef {{name: string, places_in_use: number, waiting: number, shed: number, challenged: number}} QueueClass */
/** @typedef {{places: number, auto: boolean, places_in_use: number, waiting: number, regulars: number, classes: QueueClass[]}} Queue */
/** @typedef {{requests: number, errors: number, latency: number | null}} Recent */
/** @typedef {{name: string, percent: number}} Share */
/** @typedef {{name: string, overloaded_for: number | null, in_flight: number, recent: Recent, queue: Queue | null, costly_paths: Share[], costly_parameters: Share[]}} Route */
/** @typedef {{version: string, connections: number, held: number, store: string, problems: string[], routes: Route[], rules: Rule[], bans: Ban[]}} Status */
/** @typedef {{rule: string, fingerprint: string, limit: number, remaining: number, unit: string, more_in: number, banned_for: number}} Balance */
/** @typedef {{id: string, cells: string[], actions: Record<string, () => Promise<string>>}} Row */

/** @type {Outcome[]} */
const OUTCOMES = ['allowed', 'held', 'refused', 'would_refuse'];
const SECONDS_SHOWN = 60;
const RECENT_SECONDS = 10;

/** @type {Map<string, {card: HTMLElement, last: Rule, at: number, rates: number[][]}>} */
const charts = new Map();
let inspected = '';
let noticeTimer = 0;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(id: string) => HTMLInputElement} */
const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @type {(parent: Element, selector: string) => HTMLElement} */
const within = (parent, selector) => /** @type {HTMLElement} */ (parent.querySelector(selector));

/** @type {(tag: string, ...children: (Node | string)[]) => HTMLElement} */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @type {(id: string) => HTMLElement} */
const fromTemplate = (id) => /** @type {HTMLElement} */ (/** @type {HTMLTemplateElement} */ (byId(id)).content.children[0].cloneNode(true));

/** @type {(seconds: number) => string} */
function span(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** @type {(text: string) => void} */
function notify(text) {
  byId('notice').textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => { byId('notice').textContent = ''; }, 6000);
}

/** @type {(token: string) => void} */
function setToken(token) {
  sessionStorage.setItem('token', token);
  byId('sign-in').hidden = Boolean(token);
  byId('main').hidden = byId('sign-out').hidden = !token;
  byId('summary').textContent = '';
  if (!token) field('token').focus();
}

/** @type {(path: string, body: object | undefined) => Promise<any>} */
async function api(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem('token')}` };
  const response = await fetch(`api/${path}`, { method: body ? 'POST' : 'GET', headers, body: JSON.stringify(body) });
  if (response.status === 401) setToken('');
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/**
 * Does what the operator asked, says how it went, and shows the result.
 * @param {() => Promise<string>} action
 */
async function perform(action) {
  try {
    notify(await action());
    await refresh();
  } catch (error) {
    notify(error instanceof TypeError ? 'Penstock is not answering.' : `Failed: ${/** @type {Error} */ (error).message}.`);
  }
}

/** @type {(label: string, key: string, rule: string) => () => Promise<string>} */
const reset = (label, key, rule) => async () => {
  await api('reset', { key, rule });
  return `${label} is reset under ${rule}.`;
};

/** @type {(address: string) => Promise<string>} */
async function ban(address) {
  const answer = await api('ban', { address, for: field('span').value });
  return `${answer.address} is banned for ${span(answer.seconds)}.`;
}

/**
 * Updates a table in place. Rows do not move while the pointer or the focus is in it, so that a
 * button is never swapped for another client's just as it is pressed.
 * @param {string} id
 * @param {Row[]} rows
 */
function showRows(id, rows) {
  const body = /** @type {HTMLTableSectionElement} */ (byId(id));
  const inUse = body.matches(':hover, :focus-within');
  const shown = new Map(Array.from(body.rows, (row) => [row.dataset.id, row]));
  for (const { id: rowId, cells, actions } of rows) {
    const known = shown.get(rowId);
    shown.delete(rowId);
    const row = known || body.insertRow();
    if (!known) {
      row.dataset.id = rowId;
      cells.forEach(() => row.insertCell());
      const buttons = row.insertCell();
      for (const [name, action] of Object.entries(actions)) {
        const button = buttons.appendChild(document.createElement('button'));
        button.textContent = name;
        button.setAttribute('aria-label', `${name} ${cells[0]}`);
        button.addEventListener('click', () => perform(action));
      }
    }
    cells.forEach((text, index) => {
      if (row.cells[index].textContent !== text) row.cells[index].textContent = text;
    });
    if (!inUse) body.append(row);
  }
  shown.forEach((row) => row.remove());
  if (!rows.length) Object.assign(body.insertRow().insertCell(), { colSpan: 5, textContent: body.dataset.empty });
}

/** @type {(rule: Rule) => void} */
function showRule(rule) {
  const newCard = () => byId('rules').appendChild(fromTemplate('rule'));
  const now = performance.now();
  const chart = charts.get(rule.name) || { card: newCard(), last: rule, at: now, rates: [] };
  charts.set(rule.name, chart);
  const elapsed = (now - chart.at) / 1000;
  if (elapsed > 0.5) {
    const rates = OUTCOMES.map((outcome) => Math.max(0, rule[outcome] - chart.last[outcome]) / elapsed);
    const seconds = Math.min(Math.round(elapsed), SECONDS_SHOWN);
    Object.assign(chart, { last: rule, at: now, rates: [...chart.rates, ...Array(seconds).fill(rates)].slice(-SECONDS_SHOWN) });
  }
  /** @type {(numbers: number[]) => number} */
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const peak = Math.max(0, ...chart.rates.map(sum));
  const scale = 20 / Math.max(peak, 1);
  within(chart.card, 'h3').textContent = rule.name;
  within(chart.card, 'p').textContent = rule.description;
  within(chart.card, '.peak').textContent = `peak ${Math.round(peak)}/s`;
  within(chart.card, 'svg').setAttribute('aria-label', `Requests a second under ${rule.name}`);
  OUTCOMES.forEach((outcome, layer) => {
    const bars = chart.rates.map((rates, index) => {
      const [x, y] = [SECONDS_SHOWN - chart.rates.length + index, 20 - sum(rates.slice(0, layer)) * scale];
      return `M${x} ${y}h.8v${-rates[layer] * scale}h-.8z`;
    });
    within(chart.card, `path.${outcome}`).setAttribute('d', bars.join(''));
    const legend = within(chart.card, `li.${outcome}`);
    legend.textContent = `${rule[outcome].toLocaleString()} ${outcome.replace('_', ' ')}`;
    legend.hidden = outcome === 'would_refuse' && !rule[outcome];
  });
}

/** @type {(table: HTMLElement, rows: (string | number)[][]) => void} */
function fill(table, rows) {
  table.hidden = !rows.length;
  within(table, 'tbody').append(...rows.map((row) => element('tr', ...row.map((cell) => element('td', cell.toLocaleString())))));
}

/** @type {(route: Route) => HTMLElement} */
function routeCard({ name, overloaded_for: overloadedFor, in_flight: inFlight, recent, queue, ...costly }) {
  const card = fromTemplate('route');
  card.classList.toggle('troubled', overloadedFor !== null);
  within(card, 'h3').textContent = name;
  within(card, '.state').textContent = overloadedFor === null ? '' : `overloaded for ${span(overloadedFor)}`;
  const figures = {
    [queue?.auto ? 'Places (auto)' : 'Places in use']: queue ? `${queue.places_in_use} of ${queue.places}` : `${inFlight}, no limit`,
    Waiting: queue ? queue.waiting : '–',
    Regulars: queue ? queue.regulars : '–',
    'Sent to the app': `${recent.requests / RECENT_SECONDS}/s`,
    Latency: recent.latency === null ? '–' : `${Math.round(recent.latency * 1000)} ms`,
    '5xx': `${recent.errors / RECENT_SECONDS}/s`,
  };
  for (const [term, value] of Object.entries(figures)) {
    within(card, 'dl').append(element('div', element('dt', term), element('dd', value.toLocaleString())));
  }
  fill(within(card, '.classes'), (queue?.classes || []).map((each) => (
    [each.name.replace(/_/g, ' '), each.places_in_use, each.waiting, each.shed, each.challenged]
  )));
  fill(within(card, '.costly'), [
    ...costly.costly_paths.map((path) => [path.name, `${path.percent}%`]),
    ...costly.costly_parameters.map((parameter) => [`?${parameter.name}=`, `${parameter.percent}%`]),
  ]);
  return card;
}

/** @type {(address: string) => () => Promise<string>} */
const unban = (address) => async () => `${(await api('unban', { address })).address} is no longer banned.`;

/** @type {(status: Status) => void} */
function showStatus(status) {
  const store = status.store === 'redis-down' ? 'Redis is down' : `counts in ${status.store === 'file' ? 'a file' : status.store}`;
  byId('summary').textContent = `${status.version} · ${status.connections} connections · ${status.held} held · ${store}`;
  byId('trouble').hidden = !status.problems.length;
  byId('problems').replaceChildren(...status.problems.map((problem) => element('li', problem.replace(/`/g, ''))));
  const routes = [...status.routes].sort((a, b) => Number(b.overloaded_for !== null) - Number(a.overloaded_for !== null));
  byId('routes').replaceChildren(...routes.map(routeCard));
  byId('rules-section').hidden = !status.rules.length;
  charts.forEach((chart, name) => {
    if (status.rules.some((rule) => rule.name === name)) return;
    chart.card.remove();
    charts.delete(name);
  });
  status.rules.forEach(showRule);

  const keys = status.rules.flatMap((rule) => rule.most_refused.map((key) => ({ ...key, rule: rule.name })));
  keys.sort((a, b) => b.refused - a.refused);
  showRows('refused', keys.slice(0, 20).map((key) => ({
    id: `${key.rule} ${key.fingerprint}`,
    cells: [key.key, key.rule, key.refused.toLocaleString(), key.seconds_ago ? `${span(key.seconds_ago)} ago` : 'now'],
    actions: {
      Reset: reset(key.key, key.fingerprint, key.rule),
      .../^[\d.]+(\/\d+)?$|^[\da-f]*:[\da-f:]+(\/\d+)?$/.test(key.key) && key.key !== key.fingerprint ? { Ban: () => ban(key.key) } : {},
    },
  })));
  showRows('bans', [
    ...status.bans.map(({ address, seconds }) => ({
      id: address,
      cells: [address, 'an operator', span(seconds)],
      actions: { Unban: unban(address) },
    })),
    ...status.rules.flatMap((rule) => rule.site_bans.map(({ address, seconds }) => ({
      id: `site ${rule.name} ${address}`,
      cells: [address, `rule ${rule.name}, site-wide`, span(seconds)],
      actions: { Unban: unban(address) },
    }))),
    ...keys.filter((key) => key.banned_for).map((key) => ({
      id: `${key.rule} ${key.fingerprint}`,
      cells: [key.key, `rule ${key.rule}`, span(key.banned_for)],
      actions: { Reset: reset(key.key, key.fingerprint, key.rule) },
    })),
  ]);
}

/** @type {(inspection: {rules: Balance[], banned_for: number, banned_by: string | null, exempt: boolean}) => void} */
function showInspection({ rules, banned_for: bannedFor, banned_by: rule, exempt }) {
  byId('inspection').hidden = false;
  byId('remarks').textContent = (bannedFor ? `Banned by ${rule ? `rule ${rule}` : 'an operator'} for ${span(bannedFor)}. ` : '') + (exempt ? 'Exempt from all rules.' : '');
  showRows('balances', rules.map((balance) => ({
    id: `${balance.rule} ${balance.fingerprint}`,
    cells: [
      balance.rule,
      `${balance.remaining} of ${balance.limit} ${balance.unit}`,
      balance.more_in ? span(balance.more_in) : '–',
      balance.banned_for ? span(balance.banned_for) : '–',
    ],
    actions: { Reset: reset('The key', balance.unit === 'passes' ? inspected : balance.fingerprint, balance.rule) },
  })));
}

/** @type {() => Promise<void>} */
async function refresh() {
  if (!sessionStorage.getItem('token')) return;
  showStatus(await api('status', undefined));
  if (inspected) showInspection(await api('inspect', { key: inspected }));
}

/** @type {(id: string, action: () => Promise<string>) => void} */
function onSubmit(id, action) {
  byId(id).addEventListener('submit', (event) => {
    event.preventDefault();
    perform(action);
  });
}

onSubmit('sign-in', async () => {
  setToken(field('token').value.trim());
  field('token').value = '';
  return '';
});
onSubmit('inspect', async () => {
  inspected = field('key').value.trim();
  return '';
});
onSubmit('ban', () => ban(field('address').value));
byId('sign-out').addEventListener('click', () => setToken(''));

// A link may carry the token in its fragment, which a browser never sends to a server.
const linked = /^#token=(.+)/.exec(location.hash);
history.replaceState(null, '', location.pathname);
setToken(linked ? decodeURIComponent(linked[1]) : sessionStorage.getItem('token') || '');
perform(async () => '');
setInterval(() => refresh().catch((error) => notify(`Cannot update: ${error.message}.`)), 1000);
