//! The figures, as a Markdown table and a chart.

/// One value for each round.
pub type Rounds = Vec<f64>;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// Of ours to theirs.
    Ratio(f64),
    /// Of ours alone.
    AtMost(f64),
}

struct Row {
    what: String,
    unit: &'static str,
    ours: Rounds,
    beside: String,
    theirs: Rounds,
    /// The ratio to each of the others that were measured.
    others: Vec<String>,
    target: Target,
}

#[derive(Default)]
pub struct Report(Vec<Row>);

/// The value that `share` of them do not exceed.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// Three significant digits.
fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.01).log10().floor()).clamp(0.0, 3.0);
    format!("{value:.*}", decimals as usize)
}

fn with_spread(values: &[f64], unit: &str) -> String {
    let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| number(quantile(values, share)));
    let middle = format!("{middle} {unit}").trim_end().to_owned();
    if values.len() == 1 { middle } else { format!("{middle} ({least}–{most})") }
}

/// Round by round, so that a slow spell of the machine falls on both sides.
fn ratios(ours: &[f64], theirs: &[f64]) -> Rounds {
    ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect()
}

impl Row {
    fn ratios(&self) -> Rounds {
        ratios(&self.ours, &self.theirs)
    }

    fn line(&self) -> String {
        let verdict = |value: f64, most: f64| if value <= most { "met" } else { "**missed**" };
        let target = match self.target {
            Target::None => String::new(),
            Target::Ratio(most) => format!("≤ {most}: {}", verdict(median(&self.ratios()), most)),
            Target::AtMost(most) => {
                format!("≤ {most} {}: {}", self.unit, verdict(median(&self.ours), most))
            }
        };
        let (theirs, ratio) = if self.theirs.is_empty() {
            Default::default()
        } else {
            let theirs = format!("{}: {}", self.beside, with_spread(&self.theirs, self.unit));
            (theirs, with_spread(&self.ratios(), ""))
        };
        let ours = with_spread(&self.ours, self.unit);
        let (what, others) = (&self.what, self.others.join(", "));
        format!("| {what} | {ours} | {theirs} | {ratio} | {target} | {others} |\n")
    }
}

impl Report {
    pub fn compare(
        &mut self,
        what: &str,
        unit: &'static str,
        ours: Rounds,
        (beside, theirs): (&str, Rounds),
        target: Target,
    ) {
        let (what, beside) = (what.into(), beside.into());
        self.0.push(Row { what, unit, ours, beside, theirs, others: Vec::new(), target });
    }

    /// `sides` are ours, the two peers of which the better one sets the target, and any others.
    pub fn among(
        &mut self,
        what: &str,
        unit: &'static str,
        mut sides: Vec<(&str, Rounds)>,
        target: Target,
    ) {
        let (_, ours) = sides.remove(0);
        let better = sides.remove(usize::from(median(&sides[1].1) < median(&sides[0].1)));
        self.compare_all(what, unit, ours, better, sides, target);
    }

    /// The target applies to `beside`, and the `others` get only a ratio.
    pub fn compare_all(
        &mut self,
        what: &str,
        unit: &'static str,
        ours: Rounds,
        beside: (&str, Rounds),
        others: Vec<(&str, Rounds)>,
        target: Target,
    ) {
        let to = |(name, theirs): &(&str, Rounds)| {
            format!("{name} {}", number(median(&ratios(&ours, theirs))))
        };
        let others = others.iter().map(to).collect();
        self.compare(what, unit, ours, beside, target);
        self.0.last_mut().unwrap().others = others;
    }

    pub fn alone(&mut self, what: &str, unit: &'static str, ours: Rounds, target: Target) {
        self.compare(what, unit, ours, ("", Vec::new()), target);
    }

    pub fn table(&self) -> String {
        let rows: String = self.0.iter().map(Row::line).collect();
        let heading = "| What | Ours | Beside | Ratio | Target | Ratio to others |";
        format!("{heading}\n|---|---|---|---|---|---|\n{rows}")
    }

    /// A bar for each ratio that has a target near or below 1, with a tick at the target.
    pub fn chart(&self) -> String {
        const LEFT: f64 = 470.0;
        const ONE: f64 = 180.0;
        const STEP: usize = 24;
        let rows = self.0.iter().filter_map(|row| match row.target {
            Target::Ratio(most) if most < 1.5 => Some((row, most)),
            _ => None,
        });
        let bars: Vec<_> = rows.enumerate().map(|(index, (row, most))| {
            let ratio = median(&row.ratios());
            let (y, width, tick) = (44 + index * STEP, ratio.min(1.7) * ONE, LEFT + most * ONE);
            let (colour, note) = if ratio <= most { ("#2b7bba", "") } else { ("#d9730d", " missed") };
            format!(
                r##"<g transform="translate(0 {y})"><text x="{}" y="12" text-anchor="end">{} / {}</text><rect x="{LEFT}" width="{width:.0}" height="16" fill="{colour}"/><path d="M{tick:.0} -2v20" stroke="#000" stroke-width="2"/><text x="{:.0}" y="12">{}{note}</text></g>"##,
                LEFT - 8.0, row.what.replace('`', ""), row.beside, tick.max(LEFT + width) + 6.0, number(ratio)
            )
        }).collect();
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="870" height="{}" font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/><text x="12" y="22" font-size="14">Our cost over the other's. Shorter is better, and the tick is the target.</text>
{}
</svg>
"##,
            52 + bars.len() * STEP,
            bars.join("\n")
        )
    }
}
