//! Markdown tables, aligned so that they also read well on a terminal.

/// What the title of a table of posts and polls ends with.
pub const LEGEND: &str =
    "for each request or completion, caller's loop included. *: misses its target.";

/// Prints a table. The first column is aligned left, and the figures right.
pub fn print(title: &str, header: &[&str], rows: &[Vec<String>]) {
    let header: Vec<String> = header.iter().map(ToString::to_string).collect();
    let width = |column: usize| {
        rows.iter()
            .chain([&header])
            .map(|row| row[column].chars().count())
            .fold(3, usize::max)
    };
    let widths: Vec<usize> = (0..header.len()).map(width).collect();
    let rule = widths
        .iter()
        .enumerate()
        .map(|(column, &width)| "-".repeat(width - 1) + if column == 0 { "-" } else { ":" });
    let rule: Vec<String> = rule.collect();

    println!("\n{title}\n");
    for row in [&header, &rule].into_iter().chain(rows) {
        print!("| {:<1$} |", row[0], widths[0]);
        for (cell, width) in row.iter().zip(&widths).skip(1) {
            print!(" {cell:>width$} |");
        }
        println!();
    }
}

/// A figure, marked with `*` unless it meets its target.
pub fn judged(figure: f64, meets_target: bool) -> String {
    marked(format_args!("{figure:.2}"), meets_target)
}

/// The same for a count, or a figure that is already formatted.
pub fn marked(figure: impl std::fmt::Display, meets_target: bool) -> String {
    format!("{figure}{}", if meets_target { "" } else { "*" })
}

/// The middle one of some measurements.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
