// The rest of the page, and its refreshing.

const PERIOD_MS = 1000, TIMEOUT_MS = 8000, MAX_PROBLEMS = 4, MAX_NOTES = 2, MAX_SPACES = 50, MAX_TRANSFERS = 5;
const $ = id => document.getElementById(id);

function showVerdict({problems, notes}) {
  // A command stands between backticks. Those in a user's name stay as they are.
  const withCode = text => text.split(/`(lycosa [^`]*)`/).map((part, at) => at % 2 ? make("code", {}, part) : part);
  const lines = (texts, style) => texts.map(text => make("p", {class: style, "data-key": text}, withCode(text)));
  return make("section", {id: "verdict", class: problems.length ? "bad" : "good"},
    make("b", {role: "status"}, problems.length ? counted(problems.length, "problem") : "No problems"),
    make("div", {}, folded(lines(problems, ""), MAX_PROBLEMS)),
    make("div", {}, folded(lines(notes, "faint"), MAX_NOTES)));
}

function showFigures({info, time}, previous) {
  // A count starts anew with its node.
  const growth = figure => previous?.info.run === info.run ? figure(info) - figure(previous.info) : null;
  const rate = figure => growth(figure) == null || time <= previous.time ? null : growth(figure) / (time - previous.time);
  const answered = growth(info => sum(info.stat.request_times.counts));
  return make("section", {id: "figures"}, [
    ["Requests a second", count(rate(info => sum(info.stat.requests)))],
    ["Failed a second", count(rate(info => info.stat.request_failures))],
    ["Mean latency", answered && duration(growth(info => info.stat.request_times.nanoseconds) / answered / 1e9)],
    ["WAL a second", known(rate(info => info.stat.wal_bytes), bytes)],
    [`Memory, of ${bytes(info.memtx.limit)}`, bytes(info.memtx.used)],
    ["Connections", count(info.stat.connections)],
  ].map(([name, value]) => make("div", {}, make("h2", {}, name), make("p", {}, value || "–"))));
}

function showCluster({bucket_count: all, to_move: left, is_settled, transfers, replicasets}) {
  const isMoving = left > 0 || transfers.length > 0;
  const buckets = (...states) => set => set.master ? sum(states.map(state => set.buckets[state])) : null;
  // These are nearly always 0.
  const rare = (heading, figure) => [heading, set => count(figure(set) || null), "number"];
  return make("section", {id: "cluster"},
    make("h2", {}, is_settled ? `All ${count(all)} buckets are in place`
      : isMoving ? `Rebalancing: ${count(left)} of ${count(all)} buckets are yet to move` : `The cluster is to have ${count(all)} buckets`),
    isMoving && make("progress", {max: all, value: all - left}),
    table("cards", replicasets, set => set.id, [
      ["Replica set", set => make("div", {class: "member"}, make("strong", {}, set.id))],
      ["Master", set => make("span", {class: set.master ? "good" : "bad"}, set.master ?? "none answers")],
      ["Weight", set => set.lock ? "locked" : String(set.weight), "number"],
      ["Buckets", set => count(buckets("active", "pinned")(set)), "number"],
      ["Target", set => count(set.target), "number"],
      rare("Pinned", buckets("pinned")),
      rare("Leaving", buckets("readonly", "sending")),
      rare("Arriving", buckets("receiving")),
      rare("Garbage", buckets("sent", "garbage")),
    ]),
    make("div", {class: "faint"}, folded(transfers.map(transfer => make("p", {}, transfer)), MAX_TRANSFERS)));
}

// They are listed by name, so that no row moves under the reader's eyes.
function showSpaces(spaces) {
  const largest = spaces.toSorted((a, b) => b.bytes - a.bytes).slice(0, MAX_SPACES).sort((a, b) => a.name.localeCompare(b.name));
  return make("section", {id: "spaces"}, table("", largest, space => space.name, [
    [spaces.length > MAX_SPACES ? `The ${MAX_SPACES} largest spaces` : "Space", space => space.name],
    ["Tuples", space => count(space.tuples), "number"],
    ["Memory", space => bytes(space.bytes), "number"],
  ]));
}

function show(report, previous) {
  const {info, status, cluster, spaces} = report, own = status.members.find(member => member.uuid === info.uuid);
  // A router's own row would say nothing of the cluster.
  const isLoneRouter = own.role === "router" && status.members.length === 1;
  document.title = `lycosa · ${own.name ?? (["router", "loading"].includes(own.role) ? own.role : nameOf(own))}`;
  update($("header"), [
    make("h1", {}, document.title),
    make("p", {class: "faint"}, `Replica set ${status.replicaset ?? "not known yet"} · ${info.version} · up for ${duration(Math.max(1, info.uptime))}`),
  ]);
  update($("main"), [
    showVerdict(status),
    showFigures(report, previous),
    cluster && showCluster(cluster),
    drawTopology([...status.members, ...status.anonymous]),
    !isLoneRouter && listMembers(status, info.uuid),
    spaces.length && showSpaces(spaces),
  ].filter(Boolean));
}

let latest, previous, shownAt = Date.now(), failure = null;

// It has a timer of its own, since a node that hangs gives no error for a long time.
function showAge() {
  const age = (Date.now() - shownAt) / 1000, isStale = failure !== null || age > STALE_SECONDS;
  const cause = failure === null ? `This node has not answered ${latest ? "since" : "yet"}.` : `This node does not answer: ${failure}.`;
  const text = latest ? `These figures are ${duration(Math.max(1, age))} old. ${cause}` : cause;
  update($("age"), isStale ? [new Text(text)] : []);
  $("age").hidden = !isStale;
  $("main").classList.toggle("stale", isStale);
}

async function refresh() {
  try {
    const source = location.origin + location.pathname.replace(/\/?$/, "/status.json");
    const response = await fetch(source, {signal: AbortSignal.timeout(TIMEOUT_MS)});
    if (!response.ok) throw new Error(await response.text());
    const report = await response.json();
    if (report.time !== latest?.time) [previous, latest] = [latest, report];
    show(latest, previous);
    [shownAt, failure] = [Date.now(), null];
  } catch (error) {
    failure = error.message.trim();
  }
  showAge();
  setTimeout(refresh, PERIOD_MS);
}

refresh();
setInterval(showAge, PERIOD_MS / 2);
