//! Lays out bar charts, in a box of 100 by 40.

const WIDTH: f64 = 100.0;
const HEIGHT: f64 = 40.0;
/// An empty bar is still drawn as a thin line.
const LEAST_HEIGHT: f64 = 0.6;

pub struct Chart {
    pub title: &'static str,
    /// The one number that sums it up.
    pub figure: String,
    pub period: &'static str,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
    pub label: String,
    pub is_empty: bool,
}

/// Makes a bar of each label and value.
pub fn bars(points: Vec<(String, f64)>) -> Vec<Bar> {
    let values = points.iter().map(|(_, value)| *value);
    let highest = values.fold(f64::MIN_POSITIVE, f64::max);
    let step = WIDTH / points.len() as f64;

    let mut bars = Vec::new();
    for (index, (label, value)) in points.into_iter().enumerate() {
        let height = (value / highest * HEIGHT).max(LEAST_HEIGHT);
        bars.push(Bar {
            x: index as f64 * step,
            y: HEIGHT - height,
            width: step * 0.7,
            height,
            label,
            is_empty: value == 0.0,
        });
    }
    bars
}
