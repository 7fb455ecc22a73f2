// Names for runs, groups of runs and evaluations. Each is unlike the others, and says what differs.

const MAX_NAMED_SETTINGS = 3; // unless more are needed to tell two things apart
const TIMESTAMPED_NAME = /-\d{8}-\d{6}(-\d+)?$/; // of a folder that `train` named
const MAX_FILE_NAME_PART = 70;

/** A missing `agent.*` key is no difference: a run of 0.1.0 lists every algorithm's, and a later one only its own. */
function differInSetting(a, b, key) {
  const valueA = a.settings[key] ?? null;
  const valueB = b.settings[key] ?? null;
  if (valueA === valueB) return false;
  if (key === "agent.cost_limit") return true; // it is missing from every run without a limit
  if (key.startsWith("agent.") && (valueA === null || valueB === null)) return false;
  return JSON.stringify(valueA) !== JSON.stringify(valueB);
}

/** Such as Straight-v1, of a run's record or a result. Release 0.1.0 stored no version. */
function versionedTask({ task, task_version: version }) {
  return version == null ? task : `${task}-v${version}`;
}

/** Of two runs, or of two tests. */
function differingKeys(a, b) {
  return Object.keys({ ...a.settings, ...b.settings }).filter((key) => differInSetting(a, b, key));
}

function describeSetting(key, value) {
  if (value == null || value === "") return `${key} unset`;
  return `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`;
}

/** `keyLists` has the differing keys for each thing that it must be told from. One of each list is always named. */
function describeDifferences(settings, keyLists) {
  const allKeys = [...new Set(keyLists.flat())].sort();
  const named = new Set();
  for (const keys of keyLists.toSorted((a, b) => a.length - b.length)) {
    if (keys.length > 0 && !keys.some((key) => named.has(key))) named.add(keys.toSorted()[0]);
  }
  for (const key of allKeys) {
    if (named.size < MAX_NAMED_SETTINGS) named.add(key);
  }
  const parts = [...named].sort().map((key) => describeSetting(key, settings[key]));
  if (allKeys.length > named.size) parts.push(`${allKeys.length - named.size} more`);
  return parts;
}

/** The names, with suffixOf(index) added to those that occur more than once. */
function madeUnique(names, suffixOf) {
  const isRepeated = (name) => names.indexOf(name) !== names.lastIndexOf(name);
  return names.map((name, i) => (isRepeated(name) ? `${name} [${suffixOf(i)}]` : name));
}

/** The settings that tell a run from the others of its task. Each algorithm has its own, apart from the task's. */
function runDifferences(run, allRuns) {
  const peers = allRuns.filter(({ record, result }) => record.task === run.record.task && !result === !run.result);
  const keyLists = peers.map((peer) => {
    const keys = differingKeys(run, peer);
    return peer.record.algo === run.record.algo ? keys : keys.filter((key) => /^(task|env)\./.test(key));
  });
  return run.record.task ? describeDifferences(run.settings, keyLists) : [];
}

/** What --name gave it, if anything. */
function givenName({ record }) {
  return record.name || "";
}

/** The runs that it must be told from: those of its own --name, or all if it has none. */
function rivalsOf(run, allRuns) {
  return givenName(run) ? allRuns.filter((other) => givenName(other) === givenName(run)) : allRuns;
}

/** What a run has that not all of its rivals have, in words. */
function distinctions(run, allRuns, { withSeed }) {
  function ifItVaries(valueOf) {
    const values = new Set(rivalsOf(run, allRuns).map(valueOf).filter((value) => value != null));
    return values.size > 1 ? valueOf(run) : null;
  }
  return [
    ifItVaries(({ record }) => record.task),
    ifItVaries(({ record, result }) => record.algo ?? result?.caption),
    ...run.differences,
    withSeed && ifItVaries(({ seed }) => (seed == null ? null : `seed ${seed}`)),
  ].filter(Boolean);
}

/** Its --name comes first, or else a folder's name that the user chose. A timestamp is left out if it can be. */
function runLabel(run, allRuns) {
  const description = distinctions(run, allRuns, { withSeed: true }).join(", ");
  if (givenName(run)) return description ? `${givenName(run)} (${description})` : givenName(run);
  if (!description) return run.short_path;
  return TIMESTAMPED_NAME.test(run.name) ? description : `${run.short_path} (${description})`;
}

function withTownName(task, town) {
  return town ? `${task} in ${town}` : task;
}

/** Such as "Step 10,000". An evaluation without a step is a test, made by `evaluate`. */
function evaluationTitle(evaluation, allEvaluations) {
  const { step, caption, task, town, settings } = evaluation;
  if (step != null) return `Step ${formatNumber(step)}`;
  const peers = allEvaluations.filter((other) => other.step == null && other.task === task);
  const differences = describeDifferences(settings, peers.map((peer) => differingKeys(evaluation, peer)));
  return [`Test: ${caption}`, withTownName(task, town), ...differences].join(", ");
}

/** The hash that ends a run's id, and a test's name. */
function endingHash(name) {
  return name.split("-").at(-1);
}

/** Gives each run its `differences` and `label`, and each evaluation its `title`. */
function nameRuns(allRuns) {
  for (const run of allRuns) {
    run.differences = runDifferences(run, rivalsOf(run, allRuns));
    const { evaluations } = run;
    const titles = evaluations.map((evaluation) => evaluationTitle(evaluation, evaluations));
    madeUnique(titles, (i) => evaluations[i].name).forEach((title, i) => {
      evaluations[i].title = title;
    });
  }
  const labels = allRuns.map((run) => runLabel(run, allRuns));
  madeUnique(labels, (i) => allRuns[i].short_path).forEach((label, i) => {
    allRuns[i].label = label;
  });
}

/** Whether two runs differ only in their seed and hardware. A folder without a config is like no other. */
function isSameExperiment(runA, runB) {
  if (givenName(runA) !== givenName(runB)) return false;
  return Boolean(runA.settings.algo) && differingKeys(runA, runB).length === 0;
}

/** Lists of runs, one for each experiment. */
function groupByExperiment() {
  const groups = [];
  for (const run of runs) {
    const group = groups.find((members) => members.every((member) => isSameExperiment(member, run)));
    if (group) group.push(run);
    else groups.push([run]);
  }
  return groups;
}

function groupName(members) {
  const [{ label, record, differences }] = members;
  if (members.length === 1) return label;
  const seeds = new Set(members.map(({ seed }) => seed));
  const unit = seeds.size < members.length ? "runs" : "seeds";
  const parts = record.name
    ? [record.name, ...distinctions(members[0], runs, { withSeed: false })]
    : [record.task, record.algo, ...differences];
  return `${parts.filter(Boolean).join(", ")} (${members.length} ${unit})`;
}

/** Says which run a text belongs to, if there are several. */
function withRunName(run, text) {
  return runs.length > 1 ? `${run.label}: ${text}` : text;
}

/** Such as "Step 10,000 (best), 85%". */
function evaluationLabel(run, { step, title, success_rate: successRate }) {
  let label = title;
  if (step != null && step === run.record.best?.step) label += " (best)";
  if (successRate != null) label += `, ${formatPercent(successRate)}`;
  return label;
}

/** The hashes keep it unlike any other, though long names are cut, and though the runs are reviewed one by one. */
function videoFileName(run, evaluation, [kind, , , episode], trace) {
  const slug = (text) => (text.match(/[\p{L}\p{N}_.=]+/gu) ?? []).join("-").slice(0, MAX_FILE_NAME_PART);
  const isTest = evaluation.step == null;
  const parts = [
    slug(run.label),
    slug(isTest ? evaluation.title : evaluation.name),
    `${kind}-${episode}`,
    trace.car && `car-${trace.car}`,
    outcomeOf(trace),
    endingHash(run.id),
    isTest && endingHash(evaluation.name),
  ];
  return `${parts.filter(Boolean).join("-")}.mp4`;
}
