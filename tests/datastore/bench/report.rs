//! Prints the results as a Markdown table.

use crate::contender::Contender;

/// One figure for each contender that was measured.
pub type Figures = Vec<(Contender, f64)>;

#[derive(Clone, Copy)]
pub enum Better {
    More,
    Less,
}

/// The least sample that `percent` of them do not exceed.
pub fn quantile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() * percent).div_ceil(100).max(1) - 1]
}

pub fn heading() {
    println!("Each peer's figure is followed by how many times better Coracle's is.\n");
    println!("| | Coracle | etcd | kine | kine, unsynced |\n|---|---|---|---|---|");
}

pub fn row(what: &str, better: Better, figures: &Figures) {
    println!("{}", render(what, better, figures));
}

fn render(what: &str, better: Better, figures: &Figures) -> String {
    let of = |wanted| figures.iter().find(|(who, _)| *who == wanted).map(|(_, figure)| *figure);
    let cell = |who| match (of(who), of(Contender::Coracle).filter(|_| who != Contender::Coracle), better) {
        (None, ..) => String::new(),
        (Some(figure), None, _) => rounded(figure),
        (Some(theirs), Some(ours), Better::More) => format!("{} ({}x)", rounded(theirs), rounded(ours / theirs)),
        (Some(theirs), Some(ours), Better::Less) => format!("{} ({}x)", rounded(theirs), rounded(theirs / ours)),
    };
    format!("| {what} | {} |", Contender::ALL.map(cell).join(" | "))
}

fn rounded(figure: f64) -> String {
    format!("{figure:.*}", usize::from(figure < 100.0) + usize::from(figure < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_above_one_always_favours_coracle() {
        let figures = vec![(Contender::Coracle, 200.0), (Contender::Kine, 50.0)];
        assert_eq!(render("rate", Better::More, &figures), "| rate | 200 |  | 50.0 (4.00x) |  |");
        assert_eq!(render("time", Better::Less, &figures), "| time | 200 |  | 50.0 (0.25x) |  |");
    }

    #[test]
    fn a_quantile_is_one_of_the_samples() {
        assert_eq!(quantile(vec![3.0, 1.0, 2.0], 50), 2.0);
        assert_eq!(quantile((1..=200).map(f64::from).collect(), 99), 198.0);
    }
}
