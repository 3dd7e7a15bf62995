"""The text of every prompt. It was written by a model for this benchmark."""

PASSAGE = (
    "The ferry leaves the north pier at seven every morning, and it carries the post, the bread and about "
    "forty passengers to the island. The crossing takes fifty minutes when the sea is calm. In winter the "
    "captain often waits for the fog to lift, so the school on the island starts an hour later. Most "
    "visitors walk straight to the lighthouse, which was built from granite that the islanders cut "
    "themselves. The last boat returns at six, and anyone who misses it must sleep at the inn."
)

_MISTAKES = {"carries": "carrys", "minutes": "minuts", "straight": "strait", "returns": "retruns"}
_MISSPELT = " ".join(_MISTAKES.get(word, word) for word in PASSAGE.split())

COPY_TASK = f"Correct the spelling mistakes in this passage. Reply with the whole passage.\n\n{_MISSPELT}"
OPEN_TASK = "Write a short story about a gardener who finds something unexpected."
SUMMARY_TASK = "Summarize this text:"

PROSE = " ".join(
    [
        PASSAGE,
        "A river changes its course slowly. Water on the outside of a bend moves faster and wears the bank "
        "away, while sand settles on the inside. After some centuries the loop is so wide that a flood cuts "
        "across its neck and leaves a curved lake behind.",
        "To make the soup, soften two onions in butter, then add carrots, barley and enough stock to cover "
        "them. Keep the heat low and stir now and then. Salt goes in last, because the liquid reduces.",
        "The committee met on Tuesday to discuss the library roof. Three builders had sent estimates, and "
        "the cheapest could not begin before autumn. Members agreed to move the maps to the ground floor "
        "and to ask the county for a grant.",
        "When a program asks for a file, the operating system first looks in memory. Only if the pages are "
        "absent does it go to the disk, which is why a second run is usually quicker than the first.",
        "Marta had repaired clocks for thirty years before anyone brought her one that ran backwards. She "
        "opened the case, counted the wheels twice, and put the kettle on. Its owner would not say where "
        "it had come from.",
    ]
)
