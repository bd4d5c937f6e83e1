//! Writes results into the manual's performance page. Each workload replaces what lies between `<!-- NAME -->` and
//! `<!-- /NAME -->`.

use std::fs;
use std::path::PathBuf;

use super::Section;

const CHARTS: &str = "charts";

pub struct Page {
    pub path: PathBuf,
    pub hardware: String,
}

impl Page {
    /// Checks that the page has the workload's markers, so that a missing one is found before a long run and not after
    /// it.
    pub fn check(&self, workload: &str) -> Result<(), String> {
        splice(&self.read()?, workload, "").map(drop)
    }

    pub fn write(&self, workload: &str, section: &Section) -> Result<(), String> {
        let mut paragraphs = vec![section.text()];
        for chart in section.charts.borrow().iter() {
            let file = format!("{CHARTS}/{}.svg", chart.name);
            let path = self.path.with_file_name(&file);
            fs::create_dir_all(self.path.with_file_name(CHARTS))
                .and_then(|()| fs::write(&path, chart.svg()))
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            paragraphs.push(format!("![{}]({file})", chart.title));
        }
        paragraphs.push(format!("<sub>`tests/benchmark --workload {workload}` on {}</sub>", self.hardware));
        let page = splice(&self.read()?, workload, &paragraphs.join("\n\n"))?;
        fs::write(&self.path, page).map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }

    fn read(&self) -> Result<String, String> {
        fs::read_to_string(&self.path).map_err(|error| format!("cannot read {}: {error}", self.path.display()))
    }
}

fn splice(page: &str, name: &str, text: &str) -> Result<String, String> {
    let (opening, closing) = (format!("<!-- {name} -->"), format!("<!-- /{name} -->"));
    let ends = page.split_once(&opening).and_then(|(before, rest)| Some((before, rest.split_once(&closing)?.1)));
    let (before, after) = ends.ok_or_else(|| format!("the page has no {opening} with a {closing} after it"))?;
    Ok(format!("{before}{opening}\n\n{text}\n\n{closing}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_workloads_own_region_is_rewritten() {
        let page = "words <!-- a -->old<!-- /a --> more <!-- b -->kept<!-- /b -->";
        let written = splice(page, "a", "new").unwrap();
        assert_eq!(written, "words <!-- a -->\n\nnew\n\n<!-- /a --> more <!-- b -->kept<!-- /b -->");
        assert_eq!(splice(&written, "a", "new").unwrap(), written);
        assert!(splice("<!-- /a --> <!-- a -->", "a", "new").is_err());
    }
}
