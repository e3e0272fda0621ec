//! Slurm's host ranges, such as `gpu[01-04,07]` and `r[0-1]n[1-2]`.

use super::MAX_HOSTS;

/// The longest name that DNS allows.
const MAX_NAME: usize = 253;

/// Splits at the commas that are outside brackets.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |character| {
        inside = character == '[' || (inside && character != ']');
        character == ',' && !inside
    })
}

/// The names that `pattern` stands for, with the last brackets varying fastest.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while !rest.is_empty() {
        let parts = match rest.strip_prefix('[') {
            Some(opened) => {
                let (inside, after) = opened.split_once(']').ok_or("a `[` is not closed")?;
                rest = after;
                numbers(inside, MAX_HOSTS / names.len())?
            }
            None => {
                let (text, after) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
                rest = after;
                vec![text.to_owned()]
            }
        };
        if longest(&names) + longest(&parts) > MAX_NAME {
            return Err(format!("a host name may have at most {MAX_NAME} characters"));
        }
        names = names.iter().flat_map(|name| parts.iter().map(move |part| format!("{name}{part}"))).collect();
    }
    Ok(names)
}

fn longest(texts: &[String]) -> usize {
    texts.iter().map(String::len).max().unwrap_or(0)
}

/// The numbers of `01-04,07`, each as wide as the start of its range, if there are at most `limit`.
fn numbers(ranges: &str, limit: usize) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |text: &str| text.parse::<u64>().ok().filter(|_| text.len() <= 20 && !text.starts_with('+'));
        let bounds = number(first).zip(number(last)).filter(|(low, high)| low <= high);
        let (low, high) =
            bounds.ok_or_else(|| format!("{} is not a rising range such as 01-04", super::parse::quoted(range)))?;
        if high - low >= (limit - numbers.len()) as u64 {
            return Err(format!("the range expands to more than {MAX_HOSTS} hosts"));
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}
