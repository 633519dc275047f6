//! Spelling suggestions.

/// The candidate that `word` most likely misspells, if any is close. Case is ignored, and the
/// earlier of two equally close candidates wins.
///
/// ```
/// assert_eq!(ucs::suggest("tpc", ["self", "shm", "tcp"]), Some("tcp"));
/// assert_eq!(ucs::suggest("infiniband", ["self", "shm", "tcp"]), None);
/// ```
pub fn suggest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let tolerance = (word.len() / 3).clamp(1, 3);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(word.len()) <= tolerance)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_ascii_lowercase()), candidate))
        .filter(|&(distance, _)| distance <= tolerance)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}
