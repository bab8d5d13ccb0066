// The boards, their health, and how to attach another.
import { address, may, post, session, useData } from "../api.js";
import { chart, guide, line, Plot } from "../charts.js";
import { bytes, clock, percent, plural } from "../format.js";
import { Action, Badge, Card, Code, Empty, Heading, Pager, Pending, Problem, Stat, Table, Timing, When } from "../parts.js";
import { server } from "../usage.js";
import { html, useQuery, useTitle } from "../view.js";

const PAGE = 25;
const ROLES = { both: "", measure: " · does not build", build: " · only builds" };

const isHeld = (board) => board.hold === "drained" || board.hold === "quarantined";
const signed = (share) => `${share < 0 ? "−" : "+"}${percent(Math.abs(share))}`;
const pathOf = (board) => `/v1/devices/${encodeURIComponent(board.name)}`;

function Drift({ board }) {
  const { data } = useData(board.control_drift !== null && address(`${pathOf(board)}/controls`, { limit: 60 }), { version: board.control_drift });
  if (board.control_drift === null) return html`<span class="muted">too few timings</span>`;
  const timings = (data?.items ?? []).filter((timing) => timing.drift !== null).reverse();
  function make(colors) {
    const points = timings.map((timing, x) => ({ x, y: timing.drift }));
    const level = guide("no drift", colors, [0, points.length - 1].map((x) => ({ x, y: 0 })));
    const scales = { x: { display: false, min: 0, max: points.length - 1 }, y: { display: false, suggestedMin: -0.1, suggestedMax: 0.1 } };
    return chart(colors, "scatter", [line("drift", colors.accent, points), { ...level, borderWidth: 1 }], scales, { legend: false });
  }
  return html`
    <div class="drift">
      <b>${signed(board.control_drift)}</b>
      ${timings.length > 1 && html`<${Plot} size="spark" label="Drift since ${clock(timings[0].created_at)}" make=${make} watch=${[data]} />`}
    </div>`;
}

function row(board, reload) {
  const act = (verb, query) => () => post(address(`${pathOf(board)}/${verb}`, query)).then(reload);
  return {
    key: board.name,
    cells: [
      html`<span class="strong anywhere">${board.name}</span><${Timing} timing=${board.timing} />
        <div class="muted small">${board.device_class} · ${plural(board.cpus, "CPU")} · ${bytes(board.memory_bytes)}${ROLES[board.role]}</div>
        ${board.hardware && html`<div class="muted small anywhere">${board.hardware}</div>`}`,
      html`<${Badge} state=${board.state === "online" ? (board.busy ? "busy" : "idle") : board.state} />
        ${board.state === "offline" && board.hold && html` <${Badge} state=${board.hold} />`}
        ${board.reason && html`<div class="muted small">${board.reason}</div>`}
        ${board.throttling && html`<div class="small"><span class="mark">throttled</span> ${board.throttling}</div>`}`,
      html`${percent(board.load)}<progress value=${board.load} aria-label="Load"></progress>`,
      html`<${Drift} board=${board} />`,
      html`<${When} at=${board.last_seen_at} />`,
      html`<div class="actions end">
        ${isHeld(board) ? html`<${Action} key="resume" label="Resume" role="admin" act=${act("resume", { expected_hold: board.hold })} />` : board.state !== "revoked" && html`
          <${Action} key="drain" label="Drain" role="admin" ask="Drain this board?" act=${act("drain")}>
            <p><b class="anywhere">${board.name}</b> finishes what it holds, and gets no more work until it is resumed.</p>
          <//>`}
      </div>`,
    ],
  };
}

function Attach() {
  const { open } = session;
  const worker = `ragtune worker ${server}`;
  const local = /^(localhost|127\..*|\[::1\])$/.test(location.hostname);
  return html`
    <${Card} title="Attach a board" hint="A board needs only outgoing connections, and the same release of ragtune.">
      ${open && html`<p>On this machine:</p><${Code} label="the local command" text="${worker} --name NAME" />`}
      <p>${open ? "For another machine, serve with Redis on an address that it can reach. Then make" : may("admin") ? "Make" : "An admin makes"} a token for the board${open ? ", after which every caller needs one" : ", with an admin's token for ADMIN_TOKEN"}:</p>
      <${Code} label="the token's command" text="ragtune token create --role device --name NAME ${server}${open ? "" : " --token ADMIN_TOKEN"}" />
      <p>On the board${local ? ", with an address of this service that it can reach" : ""}:</p>
      <${Code} label="the board's command" text="${worker} --token TOKEN" />
    <//>`;
}

export function Devices() {
  useTitle("Devices");
  const [query, change] = useQuery();
  const { data, error, reload } = useData("/v1/devices?limit=1000", { every: () => 2000 });
  if (!data) return html`<${Pending} error=${error} />`;
  const gone = (board) => board.state === "offline" || board.state === "revoked";
  const boards = data.items.toSorted((a, b) => gone(a) - gone(b) || a.name.localeCompare(b.name, "en", { numeric: true }));
  const online = boards.filter((board) => board.state === "online");
  const page = Number(query.page) || 0;
  const turn = (by) => () => change({ page: page + by });
  return html`
    <${Heading} title="Devices" detail="The boards that build, check and time schedules." />
    <${Problem} error=${error} />
    <dl class="stats">
      <${Stat} label="Online" note="of ${plural(boards.length, "board")}">${online.length}<//>
      <${Stat} label="Busy" note="building or timing now">${boards.filter((board) => board.busy).length}<//>
      <${Stat} label="Load" note="over the last minute">${percent(online.reduce((sum, board) => sum + board.load, 0) / (online.length || 1))}<//>
      <${Stat} label="Held" note="drained or in quarantine">${boards.filter(isHeld).length}<//>
    </dl>
    <${Card} title="Boards" hint="Drift is how much slower a board now runs a default schedule than it did at first. Heat or other work raises it.">
      ${boards.length
        ? html`<${Table} label="Boards" columns=${["Board", "State", "Load", "Control drift", "~Last seen", ""]}
            rows=${boards.slice(page * PAGE, (page + 1) * PAGE).map((board) => row(board, reload))} />`
        : html`<${Empty} title="No board has attached"><p>Jobs wait until one does. The commands below attach one.</p><//>`}
      <${Pager} back=${page > 0 && turn(-1)} forward=${(page + 1) * PAGE < boards.length && turn(1)} />
    <//>
    <${Attach} />`;
}
