// A row of terms is one worker's (the stage WHOLE), or is cut into parts. Then the stage PARTS
// leaves a Partial for each part in the workspace, and the stage FINISH reads them.

typedef struct {
    scalar value, peak;
    i64 place;
} Partial;

#define PARTIAL(row, part) AS(Partial, workspace)[(part) * f->rows + (row)]

typedef struct {
    i64 row, part, first, end, jump;
} Share;

HELPER Share share_of(i64 worker, const Fields *f) {
    Share share = {worker, 0, 0, f->terms, 1};
    if (f->stage == WHOLE) return share;
    if (f->interleaved) {
        share.first = share.part = peel(&worker, f->parts);
        share.row = worker;
        share.jump = f->parts;
    } else {
        share.row = peel(&worker, f->rows);
        share.part = worker;
        share.first = share.part * f->part_terms;
        if (share.part + 1 < f->parts) share.end = share.first + f->part_terms;
    }
    return share;
}

#define FOR_EACH_TERM(term, share) \
    for (i64 term = share.first; term < share.end; term += share.jump)
