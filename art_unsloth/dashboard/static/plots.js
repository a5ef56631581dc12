// Draws the charts that tabs/plots.py has made, with Plotly.

let plotly; // it is large, so it is loaded once a chart is first needed
let newestPlots;

async function drawPlots(plots, change) {
  const holder = document.getElementById("metric-plots");
  if (!holder) return;
  newestPlots = plots;
  if (plots.charts.length) {
    plotly ??= new Promise((resolve) => {
      const script = Object.assign(document.createElement("script"), { src: "plotly.js" });
      script.onload = resolve;
      script.onerror = () => (plotly = undefined);
      document.head.append(script);
    });
    await plotly;
  }
  if (plots !== newestPlots) return;
  for (const figure of [...holder.children].slice(plots.charts.length)) {
    Plotly.purge(figure.lastChild);
    figure.remove();
  }
  for (const [place, chart] of plots.charts.entries()) {
    const isNew = !holder.children[place];
    const figure = holder.children[place] ?? holder.appendChild(made("figure", "plot"));
    if (isNew) figure.append(made("figcaption"), made("div", "chart"));
    const lasts = chart.lines.map((line) => made("b", `series-${line.run}`, rounded(line.last)));
    const title = made("div", "plot-title", made("h3", "", chart.title), made("span", "", ...lasts));
    figure.firstChild.replaceChildren(title, made("div", "muted", chart.hint));
    const look = getComputedStyle(figure);
    const traces = chart.lines.flatMap((line, index) =>
      tracesOf(line, plots.runs[line.run], getComputedStyle(lasts[index]).color),
    );
    Plotly.react(figure.lastChild, traces, layoutOf(look), { displayModeBar: false, responsive: true, showTips: false });
    if (isNew) figure.lastChild.on("plotly_relayout", (moved) => zoom(moved, change));
    if (isNew) figure.lastChild.on("plotly_doubleclick", () => change({ from: null, to: null }));
  }
}

function made(name, className, ...content) {
  const created = Object.assign(document.createElement(name), className ? { className } : {});
  created.append(...content);
  return created;
}

const rounded = (value) => String(Number(value.toPrecision(4)));

function tracesOf(line, run, color) {
  const name = run.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`); // Plotly reads markup
  const logged = {
    name,
    x: line.steps,
    y: line.values,
    mode: line.steps.length > 12 ? "lines" : "lines+markers",
    line: { color, width: 1.4 },
    hovertemplate: "%{y:.6~g}",
  };
  const trend = { x: line.steps, y: line.trend, mode: "lines", line: { color, width: 5 }, opacity: 0.25 };
  return line.trend ? [{ ...trend, hoverinfo: "skip", showlegend: false }, logged] : [logged];
}

function layoutOf(look) {
  const axis = { gridcolor: look.borderTopColor, zeroline: false, automargin: true };
  return {
    height: 170,
    margin: { l: 36, r: 8, t: 6, b: 22 },
    font: { color: look.color, size: 11 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: look.backgroundColor, namelength: -1 },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to scroll
    xaxis: { ...axis, showgrid: false, unifiedhovertitle: { text: "Step %{x:,d}" } },
    yaxis: { ...axis, fixedrange: true },
  };
}

// The server then sends that stretch, of every chart and in more detail.
function zoom(moved, change) {
  const [from, to] = [moved["xaxis.range[0]"], moved["xaxis.range[1]"]];
  if (from !== undefined && to !== undefined) {
    change({ from: String(Math.floor(from)), to: String(Math.ceil(to)) });
  }
}
