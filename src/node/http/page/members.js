// The members: a drawing while they are few, and always a table.

// A figure that is older than this is shown with its age.
const STALE_SECONDS = 3;
const MAX_ANONYMOUS = 50, MAX_LABEL = 19, CARD = {width: 208, height: 56}, DRAWING_WIDTH = 740;
// The cards' centres, by their number. More of them would lie under crossing arrows.
const LAYOUTS = {
  2: [[-250, 0], [250, 0]],
  3: [[0, 0], [-260, 170], [260, 170]],
  4: [[-260, 0], [260, 0], [-260, 200], [260, 200]],
};

const nameOf = member => member.name ?? (member.id ? `member ${member.id}` : `anonymous ${member.uuid.slice(0, 8)}`);
const isWriter = member => ["master", "leader"].includes(member.role);
const colourOfLink = status => ({follow: "good", sync: "slow", connect: "slow", loading: "slow"})[status] ?? "bad";
const colourOf = member => ({good: "good", problem: "bad", down: "bad"})[member.health] ?? "unknown";
// Tarantool makes no reports, so only its links may be known.
const stateOf = member => ({good: member.has_answered ? "healthy" : "connected", problem: "has a problem", down: "no link"})[member.health] ?? "unknown";

// Long names tend to differ at one place, so their common start goes first.
function labelsOf(names) {
  const long = names.filter(name => name.length > MAX_LABEL);
  const differsAt = [...long[0] ?? ""].findIndex((letter, at) => long.some(name => name[at] !== letter));
  return names.map(name => {
    if (name.length <= MAX_LABEL) return name;
    const start = Math.max(0, Math.min(differsAt - 4, name.length - MAX_LABEL + 1));
    const rest = start ? "…" + name.slice(start) : name;
    return rest.length > MAX_LABEL ? rest.slice(0, MAX_LABEL - 1) + "…" : rest;
  });
}

function drawArrow(from, to, link, {isMutual, hasLabel}) {
  const [dx, dy] = [to.x - from.x, to.y - from.y], length = Math.hypot(dx, dy), offset = isMutual ? 30 : 0;
  // Each of two directions is bent to its right, so that they do not meet.
  const bend = {x: (from.x + to.x) / 2 - dy / length * offset * 2, y: (from.y + to.y) / 2 + dx / length * offset};
  const onRim = card => {
    const [x, y] = [bend.x - card.x, bend.y - card.y];
    const scale = 1 / Math.max(Math.abs(x) / (CARD.width / 2 + 8), Math.abs(y) / (CARD.height / 2 + 8));
    return {x: card.x + x * scale, y: card.y + y * scale};
  };
  const [start, end] = [onRim(from), onRim(to)];
  const angle = Math.atan2(end.y - bend.y, end.x - bend.x) * 180 / Math.PI;
  const along = axis => 0.16 * start[axis] + 0.48 * bend[axis] + 0.36 * end[axis];
  return make("g", {class: `arrow ${colourOfLink(link.status)}`},
    make("title", {}, `${nameOf(from.member)} to ${nameOf(to.member)}: ${link.status}`),
    make("path", {d: `M${start.x} ${start.y} Q${bend.x} ${bend.y} ${end.x} ${end.y}`}),
    make("polygon", {points: "4,0 -8,-5 -8,5", transform: `translate(${end.x} ${end.y}) rotate(${angle})`}),
    hasLabel && make("text", {x: along("x"), y: along("y") + 4}, link.status));
}

function drawTopology(nodes) {
  const layout = LAYOUTS[nodes.length], labels = labelsOf(nodes.map(nameOf));
  if (!layout) return null;
  const cards = nodes.map((member, at) => ({member, label: labels[at], x: layout[at][0], y: layout[at][1]}));
  const links = cards.flatMap(to => to.member.upstreams.map(link => [cards.find(card => card.member.id && String(card.member.id) === link.from), to, link]));
  const drawn = links.filter(([from, to]) => from && from !== to), height = layout.at(-1)[1] + CARD.height + 16;
  const arrows = drawn.map(([from, to, link]) => drawArrow(from, to, link, {
    isMutual: drawn.some(([a, b]) => a === to && b === from), hasLabel: link.status !== "follow" && drawn.length <= 6,
  }));
  const viewBox = `${-DRAWING_WIDTH / 2} ${-CARD.height / 2 - 8} ${DRAWING_WIDTH} ${height}`;
  return make("section", {id: "topology"}, make("h2", {}, "Rows flow along the arrows"),
    make("svg", {viewBox, width: DRAWING_WIDTH, height, role: "img", "aria-label": "The links, as in the table below"},
      make("g", {}, arrows),
      make("g", {}, cards.map(({member, label, x, y}) => make("g", {class: `${colourOf(member)} ${isWriter(member) ? "writer" : ""}`, transform: `translate(${x} ${y})`},
        make("title", {}, nameOf(member)),
        make("rect", {x: -CARD.width / 2, y: -CARD.height / 2, ...CARD, rx: 9}),
        make("text", {class: "name", y: -4}, label),
        make("text", {class: "detail", y: 15}, [member.role, (member.health !== "good" || !member.role) && stateOf(member)].filter(Boolean).join(", ")))))));
}

// Ids in order, with each run as a range. An address stays as it is.
function ranges(sources) {
  const runs = [];
  for (const source of sources.toSorted((a, b) => a.localeCompare(b, "en", {numeric: true}))) {
    if (runs.length && Number(source) === Number(runs.at(-1).at(-1)) + 1) runs.at(-1).push(source); else runs.push([source]);
  }
  const parts = runs.flatMap(run => run.length > 2 ? `${run[0]}–${run.at(-1)}` : run);
  return parts.map(part => /^[\d–]+$/.test(part) ? `#${part}` : part).join(", ");
}

// One line for each status, so that a mesh of any size takes a line a member, and a broken link stands out.
function linksOf(member) {
  const statuses = [...new Set(member.upstreams.map(link => link.status))].sort((a, b) => (a === "follow") - (b === "follow"));
  return statuses.map(status => {
    const sources = ranges(member.upstreams.filter(link => link.status === status).map(link => link.from));
    return status === "follow" ? make("span", {class: "link"}, sources) : make("span", {class: `link ${colourOfLink(status)}`}, `${sources} ${status}`);
  });
}

function listMembers({members, anonymous}, ownUuid) {
  const who = member => make("div", {class: "member"},
    make("span", {class: `id ${colourOf(member)}`}, member.id ? `#${member.id}` : "–"),
    make("div", {}, make("strong", {}, nameOf(member)), make("small", {}, [
      member.address,
      member.uuid === ownUuid && "this node",
      member.report_age_seconds > STALE_SECONDS && `as of ${duration(member.report_age_seconds)} ago`,
    ].filter(Boolean).join(" · "))));
  const lag = member => isWriter(member) && !member.upstreams.length ? ""
    : [known(member.lag_rows, rows => counted(rows, "row")), known(member.lag_seconds, duration)].filter(Boolean).join(", ");
  const hidden = anonymous.length - MAX_ANONYMOUS;
  return make("section", {id: "members"},
    make("h2", {}, counted(members.filter(member => member.id).length, "member") + (anonymous.length ? `, ${counted(anonymous.length, "anonymous replica")}` : "")),
    table("cards", [...members, ...anonymous.slice(0, MAX_ANONYMOUS)], member => member.uuid, [
      ["Member", who],
      ["Role", member => member.role && make(isWriter(member) ? "strong" : "span", {}, member.role), "word"],
      ["State", member => make("span", {class: colourOf(member)}, stateOf(member)), "word"],
      ["Follows", linksOf, "wide"],
      ["Lag", lag, "number"],
      ["Memory", member => known(member.memory_share, share => make("span", {class: share < .9 ? "" : "bad"}, `${count(100 * share)}%`)), "number"],
    ]),
    hidden > 0 && make("p", {class: "faint"}, `${count(hidden)} more anonymous replicas are in status.json`));
}

