//! Compiled kernels on disk.
//!
//! An entry is named by a 128-bit hash of all that went into it, and holds the hash of that name and its code, then
//! the code. It is published by a rename, so processes can share a folder. The cache only saves time: an entry
//! that is damaged is rebuilt, and one that cannot be written is not kept.

use std::io::Write;
use std::path::PathBuf;

use flatmul_core::Result;
use twox_hash::XxHash3_128;

pub struct Cache {
    pub folder: Option<PathBuf>,
}

fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let mut hasher = XxHash3_128::new();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish_128().to_le_bytes()
}

impl Cache {
    /// In `FLATMUL_CACHE_DIR`, or else in the user's cache folder.
    pub fn of_user() -> Self {
        let chosen =
            std::env::var_os("FLATMUL_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        Self { folder: chosen.or_else(|| Some(dirs::cache_dir()?.join("flatmul"))) }
    }

    /// The code that was stored for these inputs, or else what `build` gives.
    pub fn get(&self, inputs: &[&[u8]], build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return build() };
        let key = digest(inputs);
        let path = folder.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + ".kernel");
        if let Ok(entry) = std::fs::read(&path)
            && let Some((sum, code)) = entry.split_first_chunk()
            && *sum == digest(&[&key, code])
        {
            return Ok(code.to_vec());
        }
        let code = build()?;
        let publish = || -> std::io::Result<()> {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[&digest(&[&key, &code])[..], &code].concat())?;
            Ok(file.persist(&path).map(drop)?)
        };
        let _ = publish();
        Ok(code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the cache gives for `inputs` if a build would give `code`.
    fn get(cache: &Cache, inputs: &[&str], code: &str) -> String {
        let inputs: Vec<_> = inputs.iter().map(|input| input.as_bytes()).collect();
        String::from_utf8(cache.get(&inputs, || Ok(code.into())).unwrap()).unwrap()
    }

    fn files(folder: &tempfile::TempDir) -> Vec<PathBuf> {
        folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn an_entry_is_reused_only_for_the_same_inputs() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: Some(folder.path().join("new/folder")) };
        assert_eq!(get(&cache, &["ab", "c"], "first"), "first");
        assert_eq!(get(&cache, &["ab", "c"], "second"), "first");
        assert_eq!(get(&cache, &["a", "bc"], "third"), "third");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: Some(folder.path().into()) };
        let damages: [fn(&mut Vec<u8>); 4] =
            [Vec::clear, |entry| entry.truncate(18), |entry| entry[19] ^= 1, |entry| entry.push(0)];
        get(&cache, &["source"], "first");
        for (i, damage) in damages.into_iter().enumerate() {
            let (path, code) = (&files(&folder)[0], format!("rebuilt {i}"));
            let mut entry = std::fs::read(path).unwrap();
            damage(&mut entry);
            std::fs::write(path, entry).unwrap();
            assert_eq!(get(&cache, &["source"], &code), code);
            assert_eq!(get(&cache, &["source"], "unused"), code);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_is_no_error() {
        // Permissions do not bind every user, but nobody can make a folder inside a file.
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache { folder: Some(file.path().join("cache")) };
        assert_eq!(
            [get(&cache, &["source"], "first"), get(&cache, &["source"], "second")],
            ["first", "second"]
        );
    }

    #[test]
    fn rival_writers_leave_whole_entries_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let cache = Cache { folder: Some(folder.path().into()) };
                scope.spawn(move || {
                    for name in (0..20).map(|i| i.to_string()) {
                        let code = name.repeat(50_000);
                        assert!(get(&cache, &[&name], &code) == code);
                    }
                });
            }
        });
        assert_eq!(files(&folder).len(), 20);
        let cache = Cache { folder: Some(folder.path().into()) };
        assert!((0..20).all(|i| get(&cache, &[&i.to_string()], "") == i.to_string().repeat(50_000)));
    }
}
