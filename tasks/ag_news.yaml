task: ag_news
description: Headlines and leads on four topics, up to 35 words (AG News; Zhang, Zhao and LeCun 2015).
dataset_path: fancyzhx/ag_news
training_split: train
test_split: test
replace: {"\\": " ", " #39;": "'", " quot;": '"'} # artefacts of the web scraping
max_words: 35 # about 48 tokens, the limit in Kamahi and Yaghoobzadeh 2024
doc_to_choice: [world, sport, business, tech]
doc_to_target: label
doc_to_text: "Is the news story below about world, sport, business or tech? Answer with one word.\n```\n{{text}}\n```\nAnswer:"
tuned_prompt: "{{text}}\nAmong world, sport, business and tech, the topic of this news story is"
chat:
  user: "Is this news story about world, sport, business or tech?\n\n{{text}}"
  answer: The topic is
cues:
  world: "world news : war , politics and foreign governments :"
  sport: "sports news : teams , players and matches :"
  business: "business news : companies , profits and markets :"
  tech: "technology news : software , internet and science :"
metadata: {version: 1}
