//! The report's ratios as an SVG plot: a line for each, on a logarithmic axis.

use super::table::factor;
use super::{Report, Row, Target, Verdict};
use crate::stats::Ratio;

const WIDTH: usize = 1080;
const AXIS_LEFT: f64 = 640.0;
const AXIS_WIDTH: f64 = 380.0;
const TICKS: [f64; 7] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];
const TOP: usize = 80;
const LINE_HEIGHT: usize = 22;
const LEGEND: &str = "Ramet's time over the other's, with its 95% interval; left is better. \
    A black bar is the target: blue meets it, orange misses it.";

impl Report {
    pub fn svg(&self) -> String {
        let rows: Vec<_> = self.rows.iter().filter_map(|row| Some((row, row.ratio?))).collect();
        let height = TOP + rows.len() * LINE_HEIGHT;
        let mut parts = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
            ),
            format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
            text(10.0, 18, "start", LEGEND),
            text(10.0, 36, "start", &format!("Host: {}", self.host_with(" emulated"))),
        ];
        for tick in TICKS {
            let x = position(tick);
            let colour = if tick == 1.0 { "#888" } else { "#ddd" };
            parts.push(format!(r#"<path d="M{x:.1} {}V{height}" stroke="{colour}"/>"#, TOP - 14));
            parts.push(text(x, TOP - 20, "middle", &tick.to_string()));
        }
        for (index, (row, ratio)) in rows.into_iter().enumerate() {
            parts.extend(line(row, ratio, TOP + index * LINE_HEIGHT));
        }
        parts.join("\n") + "\n</svg>\n"
    }
}

fn line(row: &Row, ratio: Ratio, y: usize) -> Vec<String> {
    let colour = match row.verdict {
        Verdict::Met => "#0072b2",
        Verdict::Missed => "#d55e00",
        Verdict::NotJudged | Verdict::Failed => "#888",
    };
    let against = row.against.as_ref().map_or("", |series| &series.name);
    let [low, high] = ratio.interval.unwrap_or([ratio.value; 2]).map(position);
    let mut parts = vec![
        text(AXIS_LEFT - 12.0, y + 4, "end", &format!("{} / {against}", row.measure)),
        format!(r#"<path d="M{low:.1} {y}H{high:.1}" stroke="{colour}" stroke-width="2"/>"#),
        format!(r#"<circle cx="{:.1}" cy="{y}" r="4" fill="{colour}"/>"#, position(ratio.value)),
        text(WIDTH as f64 - 10.0, y + 4, "end", &factor(ratio.value)),
    ];
    if let Target::RatioAtMost(limit) = row.target {
        parts.push(format!(
            r#"<path d="M{:.1} {}v14" stroke="black" stroke-width="2"/>"#,
            position(limit),
            y - 7
        ));
    }
    parts
}

/// A ratio beyond the axis is drawn at its end.
fn position(ratio: f64) -> f64 {
    let [least, .., most] = TICKS;
    AXIS_LEFT + AXIS_WIDTH * (ratio.clamp(least, most) / least).log(most / least)
}

fn text(x: f64, y: usize, anchor: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{content}</text>"#)
}
