//! Draws `docs/performance.svg` from the first table of `docs/performance.md`, as the engine's lead over TurboMind:
//! `cargo run --example chart`.

use std::path::Path;

use anyhow::{Context, Result, ensure};

const COLORS: [&str; 3] = ["#0072b2", "#e69f00", "#009e73"];
// In pixels: the picture's width, the plot's corner, a lead of 1, a bar's height and a workload's.
const WIDTH: usize = 720;
const LEFT: usize = 130;
const TOP: usize = 66;
const UNIT: usize = 140;
const BAR: usize = 11;
const ROW: usize = 42;

/// A workload, and how many times as fast the engine is on each model.
type Leads<'a> = (&'a str, Vec<f64>);

/// For a row whose cells are "ours (the peer's)".
fn leads<'a>(row: &[&'a str]) -> Option<Leads<'a>> {
    let [name, unit, cells @ ..] = row else { return None };
    let number = |text: &str| text.replace(',', "").parse::<f64>().ok();
    let lead = |cell: &&str| {
        let (ours, peer) = cell.strip_suffix(')')?.split_once(" (")?;
        Some((number(ours)? / number(peer)?).powi(if *unit == "ms" { -1 } else { 1 }))
    };
    Some((name, cells.iter().map(lead).collect::<Option<_>>()?))
}

fn text(x: usize, y: usize, words: &str, style: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {style}>{words}</text>"#)
}

fn rectangle(x: usize, y: usize, width: usize, height: usize, color: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{color}"/>"#)
}

fn draw(models: &[&str], workloads: &[Leads]) -> String {
    let bottom = TOP + ROW * workloads.len();
    let (height, title) = (bottom + 28, "Rankwise's speed as a multiple of TurboMind's, one H100, bf16");
    let size = format!(r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#);
    let mut lines = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">"##
        ),
        rectangle(0, 0, WIDTH, height, "#fff"),
        text(LEFT, 24, title, r#"font-size="14" font-weight="bold""#),
    ];
    for (x, (model, color)) in (LEFT..).step_by(UNIT).zip(models.iter().zip(COLORS)) {
        lines.extend([rectangle(x, 38, BAR, BAR, color), text(x + 16, 48, model, "")]);
    }
    for (top, (name, leads)) in (TOP..).step_by(ROW).zip(workloads) {
        lines.push(text(LEFT - 8, top + 20, name, r#"text-anchor="end""#));
        for (y, (lead, color)) in (top..).step_by(BAR).zip(leads.iter().zip(COLORS)) {
            let width = (UNIT as f64 * lead).round() as usize;
            lines.push(rectangle(LEFT, y, width, BAR - 1, color));
            lines.push(text(LEFT + width + 4, y + 9, &format!("{lead:.2}"), r#"font-size="10""#));
        }
    }
    lines.push(rectangle(LEFT + UNIT, TOP - 6, 1, bottom - TOP + 6, "#222"));
    lines.push(text(LEFT + UNIT, bottom + 16, "TurboMind = 1", r#"text-anchor="middle""#));
    lines.join("\n") + "\n</svg>\n"
}

fn main() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = std::fs::read_to_string(docs.join("performance.md"))?;
    let table = page.lines().skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let rows: Vec<Vec<_>> = table
        .map(|line| line.trim_matches('|').split('|').map(|cell| cell.trim_matches([' ', '`'])).collect())
        .collect();
    let models = rows.first().and_then(|header| header.get(2..)).context("the page has no table of workloads")?;
    ensure!(models.len() <= COLORS.len(), "there are more models than colors");
    // The workloads end at `ready`, where the two engines time different things.
    let workloads = rows.iter().skip(2).take_while(|row| row[0] != "ready");
    let workloads = workloads.map(|row| leads(row).with_context(|| format!("cannot read the row {row:?}")));
    let workloads: Vec<_> = workloads.collect::<Result<_>>()?;
    Ok(std::fs::write(docs.join("performance.svg"), draw(models, &workloads))?)
}
