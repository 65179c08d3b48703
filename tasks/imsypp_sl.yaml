include: _slovenian.yaml
task: imsypp_sl
description: Slovenian tweets, clean or hate, up to 40 words (IMSyPP-sl; Kralj Novak, Mozetič and Ljubešić 2021). You bring the file.
dataset_path: imsypp_sl
table:
  origin: >-
    The tweets' ids and their 'vrsta' (0 to 3, its words, or both) are at https://hdl.handle.net/11356/1398.
    That release has no texts, so add each tweet's.
fields: {text: text}
anonymise: true
max_words: 40 # about 58 tokens, the limit in Klemen 2021
doc_to_choice: [clean, hate]
doc_to_target: vrsta
label_values:
  clean: [0, ni sporni govor, 0 ni sporni govor]
  hate: [1, nespodobni govor, 1 nespodobni govor, 2, žalitev, 2 žalitev, 3, nasilje, 3 nasilje]
doc_to_text: "Is the Slovenian tweet below clean or hate? Answer with one word.\n```\n{{text}}\n```\nAnswer:"
tuned_prompt: "{{text}}\nBetween clean and hate, the speech in this tweet is"
cues:
  clean: "Lep pozdrav in hvala:"
  hate: "Sram te bodi, bedak:"
metadata: {version: 1}
