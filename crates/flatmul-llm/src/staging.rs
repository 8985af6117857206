//! A folder that is written whole or not at all, even by a process that is killed.
//!
//! The files are made in a hidden folder, whose maker holds a lock on a file in it. The system releases that lock when
//! the process ends in any way, so the next run can tell a leftover from work in progress.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::files;

const PREFIX: &str = ".flatmul-partial-";
/// The locked file. Before files are moved one by one, their names are written to it, one to a line.
const LOCK: &str = "lock";
const FILES: &str = "files";
/// It is moved last, since no reader takes a folder without it for a model.
const LAST: &str = "config.json";
/// The most bytes of the result's name that go into that of the hidden folder. File systems allow 255 in all.
const NAME_BYTES: usize = 200;

/// The hidden folder, which is removed when this is dropped.
pub struct Staging {
    out: PathBuf,
    folder: PathBuf,
    lock: File,
}

impl Staging {
    /// Refuses an `out` that holds anything but what a killed run left there. It changes nothing.
    pub fn check(out: &Path) -> Result<()> {
        leftovers(out).map(drop)
    }

    /// Clears away what a killed run left, and starts afresh.
    pub fn new(out: &Path) -> Result<Self> {
        for path in leftovers(out)? {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        // It must be on the result's file system. An empty `out` may be a mount point or someone's working folder, so
        // that is filled and not replaced.
        let folder = if out.is_dir() { out.join(format!("{PREFIX}new")) } else { beside(out) };
        fs::create_dir_all(&folder)?;
        let lock = File::options().create(true).write(true).truncate(false).open(folder.join(LOCK))?;
        take(&lock, out)?;
        let staging = Self { out: out.to_owned(), folder, lock };
        fs::create_dir(staging.files())?;
        Ok(staging)
    }

    /// Where the files are to be written.
    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    /// Moves the files to their place.
    pub fn publish(mut self) -> Result<()> {
        if !self.out.is_dir() {
            return Ok(fs::rename(self.files(), &self.out)?);
        }
        ensure!(
            names(&self.out)?.iter().all(|name| self.folder.ends_with(name)),
            "something else has written to it meanwhile"
        );
        let mut names = files::names_in(&self.files())?;
        names.sort_by_key(|name| name == LAST);
        self.lock.write_all(names.join("\n").as_bytes())?;
        names.iter().try_for_each(|name| Ok(fs::rename(self.files().join(name), self.out.join(name))?))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed here is removed by the next run.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// The hidden folder for an `out` that does not exist.
fn beside(out: &Path) -> PathBuf {
    let name = out.file_name().unwrap_or_default().to_string_lossy();
    files::folder_of(out).join(format!("{PREFIX}{}", &name[..name.floor_char_boundary(NAME_BYTES)]))
}

/// On a file system without locks, every run counts as the only one.
fn take(lock: &File, out: &Path) -> Result<()> {
    ensure!(
        !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)),
        "another `flatmul quantize` is writing {}; wait for it, or give another folder",
        out.display()
    );
    Ok(())
}

fn names(folder: &Path) -> std::io::Result<Vec<OsString>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// What killed runs left for `out`, in the order in which to remove it. Anything else in `out` is an error.
fn leftovers(out: &Path) -> Result<Vec<PathBuf>> {
    let mut inside = Vec::new();
    if out.symlink_metadata().is_ok() {
        inside = names(out).with_context(|| format!("cannot write into {}", out.display()))?;
    }
    let is_hidden = |name: &OsString| name.to_string_lossy().starts_with(PREFIX) && out.join(name).is_dir();
    let (hidden, others): (Vec<_>, Vec<_>) = inside.into_iter().partition(is_hidden);
    let hidden =
        hidden.iter().map(|name| out.join(name)).chain(Some(beside(out)).filter(|path| path.is_dir()));
    let (hidden, mut moved) = (Vec::from_iter(hidden), Vec::new());
    for folder in &hidden {
        if let Ok(lock) = File::options().read(true).write(true).open(folder.join(LOCK)) {
            take(&lock, out)?;
            // A run that has moved its last file has left a whole model, which is no leftover.
            let waits = |name: &str| folder.join(FILES).join(name).exists();
            let listed = std::io::read_to_string(lock)?;
            moved.extend(listed.lines().filter(|name| waits(LAST) && !waits(name)).map(OsString::from));
        }
    }
    if let Some(name) = others.iter().find(|name| !moved.contains(name)) {
        bail!("{} is not empty: it holds {}; give a new or empty folder", out.display(), name.display());
    }
    Ok(others.iter().map(|name| out.join(name)).chain(hidden).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_was_killed_while_it_moved_its_files_is_undone() {
        let out = tempfile::tempdir().unwrap();
        let (out, hidden) = (out.path(), out.path().join(format!("{PREFIX}new")));
        fs::create_dir_all(hidden.join(FILES)).unwrap();
        fs::write(hidden.join(LOCK), format!("weights\n{LAST}")).unwrap();
        for path in [hidden.join(FILES).join(LAST), out.join("weights"), out.join("notes")] {
            fs::write(path, "").unwrap();
        }
        let refusal = || Staging::new(out).err().unwrap().to_string();
        assert!(refusal().contains("it holds notes") && out.join("weights").exists());
        fs::remove_file(out.join("notes")).unwrap();

        fs::rename(hidden.join(FILES).join(LAST), out.join(LAST)).unwrap();
        assert!(refusal().contains("is not empty") && out.join("weights").exists());

        fs::rename(out.join(LAST), hidden.join(FILES).join(LAST)).unwrap();
        drop(Staging::new(out).unwrap());
        assert!(names(out).unwrap().is_empty());
    }
}
