//! Lays packages out in a directory as dpkg would, without running their scripts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process;

/// Makes `/bin` and its like the links into `/usr` that every Debian system has.
pub fn merge_usr(root: &Path) -> Result<()> {
    for name in ["bin", "lib", "lib64", "sbin"] {
        let target = Path::new("usr").join(name);
        fs::create_dir_all(root.join(&target))?;
        symlink(target, root.join(name))?;
    }
    Ok(())
}

/// Unpacks the package file `deb` under `root`.
pub fn deb(deb: &Path, root: &Path) -> Result<()> {
    let mut contents = Command::new("dpkg-deb");
    contents.arg("--fsys-tarfile").arg(deb);
    let mut tar = Command::new("tar");
    tar.args([
        "--extract",
        "--keep-directory-symlink",
        "--no-same-owner",
        "--no-same-permissions",
    ]);
    tar.current_dir(root);
    process::pipe(contents, tar)
}

/// Lists everything under `root` but directories, without following links.
pub fn files(root: &Path) -> Result<Vec<(PathBuf, fs::Metadata)>> {
    let (mut files, mut pending) = (Vec::new(), vec![root.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(&dir).with_context(|| format!("cannot list {}", dir.display()))? {
            let entry = entry?;
            match entry.metadata()? {
                metadata if metadata.is_dir() => pending.push(entry.path()),
                metadata => files.push((entry.path(), metadata)),
            }
        }
    }
    Ok(files)
}

/// Makes absolute links relative, so that they mean the same whether or not `root` is the root.
pub fn confine_links(root: &Path) -> Result<()> {
    for (link, _) in files(root)?
        .iter()
        .filter(|(_, metadata)| metadata.is_symlink())
    {
        if let Ok(target) = fs::read_link(link)?.strip_prefix("/") {
            let depth = link.strip_prefix(root)?.components().count() - 1;
            fs::remove_file(link)?;
            symlink(Path::new(&"../".repeat(depth)).join(target), link)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_link_stays_inside_the_tree() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let root = dir.path();
        merge_usr(root)?;
        fs::write(root.join("usr/bin/sh"), "the tree's")?;
        symlink("/bin/sh", root.join("lib64/link"))?;
        confine_links(root)?;
        assert_eq!(fs::read(root.join("lib64/link"))?, b"the tree's");
        Ok(())
    }
}
