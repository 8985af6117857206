//! Downloading a model's files. None gets its name in the cache before it has passed its check.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};
use ureq::http::StatusCode;

use super::cache::{self, Repository, Snapshot};
use super::client::Client;
use super::listing::Listing;
use super::request::Request;
use super::verify::Expected;
use super::{Progress, failure, refusal};

/// Makes the model whole in the cache at the listing's commit, and returns its path.
pub fn model(
    request: &Request,
    client: &Client,
    repository: &Repository,
    listing: &Listing,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    let snapshot = repository.snapshot(&listing.commit);
    snapshot.keep_listing(listing);
    let path = request.gather(&listing.names(), &snapshot.folder, |name| {
        let address = format!("{}/resolve/{}/{name}", request.id, listing.commit);
        let download = Download { client, repository, snapshot: &snapshot, progress, name, address };
        download
            .provide(listing.expected(name))
            .with_context(|| format!("cannot download {name} of {}", request.id))
    })?;
    snapshot.make_main()?;
    Ok(path)
}

/// One file on its way into a snapshot.
struct Download<'a> {
    client: &'a Client,
    repository: &'a Repository,
    snapshot: &'a Snapshot<'a>,
    progress: &'a dyn Progress,
    name: &'a str,
    /// The file's path on the hub.
    address: String,
}

impl Download<'_> {
    fn provide(&self, listed: Expected) -> Result<()> {
        let Self { snapshot, progress, name, .. } = *self;
        let mut expected = if listed.is_listed { listed } else { listed.or(self.describe()?) };
        let path = snapshot.folder.join(name);
        let modified = || path.metadata().and_then(|file| file.modified()).ok();
        let seen = modified();
        match snapshot.check(name, &expected, progress) {
            Ok(()) => return Ok(()),
            Err(fault) if seen.is_some() => progress.note(&format!("the cached {fault:#}")),
            Err(_) => (),
        }

        let _lock = snapshot.lock(name, &expected, progress)?;
        if modified() != seen && snapshot.check(name, &expected, progress).is_ok() {
            return Ok(()); // Another program held the lock, and finished.
        }
        let source = match self.find_copy(&expected) {
            Some(copy) => copy,
            None => self.fetch(&mut expected)?,
        };
        if expected.hash.is_none() {
            progress
                .note(&format!("the hub gives no hash for {name}, so only its size and form are checked"));
        }
        snapshot.publish(&source, name, &expected, progress)
    }

    /// What the headers of the file's address say of it.
    fn describe(&self) -> Result<Expected> {
        let reply = self.client.describe(&self.address)?;
        if reply.is_temporary_failure() {
            return Err(refusal::of_file(&reply));
        }
        // A mirror may refuse HEAD alone. If it refuses the file too, the download says why.
        Ok(reply.expected)
    }

    /// The same content from another commit, ready to be published.
    fn find_copy(&self, expected: &Expected) -> Option<PathBuf> {
        let blob = self.repository.blob(expected.hash.as_ref()?);
        if expected.check(&blob, self.name).is_ok() {
            return Some(blob);
        }
        // A snapshot may hold the file itself, with no blob.
        let earlier = self.repository.main()?.folder.join(self.name);
        if earlier.is_symlink() || earlier.starts_with(&self.snapshot.folder) {
            return None;
        }
        expected.check(&earlier, self.name).ok()?;
        cache::write(&blob, |blob| fs::hard_link(&earlier, blob)).ok().map(|()| blob)
    }

    /// Downloads and checks the file, and returns where it is. `expected` gains what the response says.
    fn fetch(&self, expected: &mut Expected) -> Result<PathBuf> {
        let partial = self.snapshot.partial(self.name);
        // A run that was killed while it published leaves a link here, which must not be written through.
        if partial.is_symlink() {
            cache::write(&partial, |link| fs::remove_file(link))?;
        }
        loop {
            let was_resumed = self.transfer(&partial, expected)?;
            let Err(fault) = expected.check(&partial, self.name) else { return Ok(partial) };
            cache::write(&partial, |partial| fs::remove_file(partial))?;
            // If an earlier run left the start of the file, the damage may be there. The second round starts afresh.
            if !was_resumed {
                return Err(wrong_file(fault));
            }
        }
    }

    /// Appends the rest of the file to `partial`, and returns whether its start was left by an earlier run.
    fn transfer(&self, partial: &Path, expected: &mut Expected) -> Result<bool> {
        let mut file = cache::write(partial, |path| File::options().append(true).create(true).open(path))?;
        let unwritable = |error| failure::of_writing(error, partial);
        // The last byte comes again, since a range must not be empty.
        let mut kept = file.metadata()?.len().saturating_sub(1);
        let mut reply = self.client.download(&self.address, kept)?;
        let is_partial = reply.status() == StatusCode::PARTIAL_CONTENT;
        let is_other_range =
            reply.header("content-range").is_some_and(|range| !range.starts_with(&format!("bytes {kept}-")));
        if reply.status() == StatusCode::RANGE_NOT_SATISFIABLE || is_partial && is_other_range {
            (kept, reply) = (0, self.client.download(&self.address, 0)?);
        }
        match reply.status() {
            StatusCode::PARTIAL_CONTENT => (),
            StatusCode::OK => kept = 0,
            _ => return Err(refusal::of_file(&reply)),
        }

        // A response that cannot be the file is refused before it overwrites what was kept.
        let length = reply.number("content-length");
        if reply.is_web_page() && expected.size.is_some_and(|size| length != Some(size)) {
            return Err(wrong_file(anyhow!("it is a web page")));
        }
        if let (StatusCode::OK, Some(length)) = (reply.status(), length) {
            expected.check_size(length).map_err(wrong_file)?;
        }
        *expected = expected.clone().or(reply.expected.clone());

        // Windows cannot shorten a file that is open for appending.
        File::options().write(true).open(partial).and_then(|file| file.set_len(kept)).map_err(unwritable)?;
        self.progress.start(self.name, expected.size.unwrap_or(kept.saturating_add(length.unwrap_or(0))));
        self.progress.advance(kept);
        // One byte too many is enough to fail the check, and an endless body cannot fill the disk.
        let limit = expected.size.map_or(u64::MAX, |size| size.saturating_sub(kept).saturating_add(1));
        let (host, mut size) = (reply.host.clone(), kept);
        reply.read(limit, |piece| {
            size += piece.len() as u64;
            self.progress.advance(piece.len() as u64);
            file.write_all(piece).map_err(unwritable)
        })?;
        file.sync_all().map_err(unwritable)?;
        // Without a length, a broken connection looks like the end of the body.
        if length.is_none() && expected.size.is_some_and(|whole| size < whole) {
            return Err(failure::broken_off(&host));
        }
        Ok(kept > 0)
    }
}

fn wrong_file(fault: Error) -> Error {
    anyhow!("what arrived is not the file ({fault:#}); try again, or {}", failure::CHECK_THE_ROUTE)
}
