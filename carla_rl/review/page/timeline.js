// An episode's events in the player: its scenarios' triggers and ends, and its infractions.

const TRIGGER = "trigger";
const SCENARIO_END = "scenario_end";
const INFRACTION_NAMES = {
  vehicle: "hit a vehicle",
  walker: "hit a walker",
  static: "hit an object",
  contact: "touched something",
  red_light: "ran a red light",
  stop_sign: "ran a stop sign",
  outside_lanes: "left its lanes",
  not_yielding: "did not make way for an emergency vehicle",
  scenario_time_out: "a scenario timed out",
};

function isInfraction({ kind }) {
  return kind !== TRIGGER && kind !== SCENARIO_END;
}

/** The frame of a trace's first infraction, or undefined. */
function firstFaultOf(trace) {
  return trace.events?.find(isInfraction)?.step;
}

/** Those that get a mark: an end only closes its scenario's span. */
function markedEvents(trace) {
  return (trace.events ?? []).filter(({ kind }) => kind !== SCENARIO_END);
}

function eventColour(event) {
  return isInfraction(event) ? COLOURS.red : COLOURS.yellow;
}

function describeEvent(event, trace) {
  const what = isInfraction(event) ? (INFRACTION_NAMES[event.kind] ?? formatName(event.kind)) : event.subject;
  return `${formatNumber(event.step * trace.step_seconds, 1)} s: ${what}`;
}

/** A row of marks for each trace with events. A click on a mark goes there. */
function timelineMarks(traces, playhead) {
  const percent = (frames) => `${(100 * frames) / playhead.lastFrame}%`;

  function span(trigger, trace) {
    const end = trace.events.find(({ kind, scenario }) => kind === SCENARIO_END && scenario === trigger.scenario);
    const frames = (end?.step ?? lastFrameOf(trace)) - trigger.step;
    const style = `left:${percent(trigger.step)};width:${percent(frames)};background:${COLOURS.yellow}`;
    return el("div.span", { style, title: trigger.subject });
  }

  function mark(event, trace) {
    const title = describeEvent(event, trace);
    const style = `left:${percent(event.step)};background:${eventColour(event)}`;
    const onclick = () => playhead.seek(event.step, { playing: false });
    return el("button", { title, "aria-label": title, style, onclick });
  }

  return traces.map((trace) => {
    const events = markedEvents(trace);
    const spans = events.filter(({ kind }) => kind === TRIGGER).map((trigger) => span(trigger, trace));
    return Boolean(trace.events) && el("div.marks", {}, spans, events.map((event) => mark(event, trace)));
  });
}

/** The first trace's marks in words. A click plays from a little before. */
function eventList([trace], playhead) {
  const buttons = markedEvents(trace).map((event) => {
    const onclick = () => playhead.seek(event.step - SECONDS_BEFORE_FAILURE / trace.step_seconds, { playing: true });
    return el("button", { onclick, title: event.subject }, colourDot(eventColour(event)), describeEvent(event, trace));
  });
  return buttons.length > 0 && el("div.bar.events", {}, buttons);
}
