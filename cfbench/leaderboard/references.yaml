# The works that the built-in methods cite, by a method's `citation`. Each has BibTeX's fields.
Abnar and Zuidema 2020:
  title: Quantifying Attention Flow in Transformers
  author: Abnar, S. and Zuidema, W.
  booktitle: ACL
  url: https://arxiv.org/abs/2005.00928
Achtibat et al. 2024:
  title: "AttnLRP: Attention-Aware Layer-Wise Relevance Propagation for Transformers"
  author: Achtibat, R. and Hatefi, S. M. V. and Dreyer, M. and Jain, A. and Wiegand, T. and Lapuschkin, S. and Samek, W.
  booktitle: ICML
  url: https://proceedings.mlr.press/v235/achtibat24a.html
Bahdanau, Cho and Bengio 2015:
  title: Neural Machine Translation by Jointly Learning to Align and Translate
  author: Bahdanau, D. and Cho, K. and Bengio, Y.
  booktitle: ICLR
  url: https://arxiv.org/abs/1409.0473
Chefer, Gur and Wolf 2021:
  title: Generic Attention-model Explainability for Interpreting Bi-Modal and Encoder-Decoder Transformers
  author: Chefer, H. and Gur, S. and Wolf, L.
  url: https://arxiv.org/abs/2103.15679
Cohen-Wang et al. 2024:
  title: "ContextCite: Attributing Model Generation to Context"
  author: Cohen-Wang, B. and Shah, H. and Georgiev, K. and Madry, A.
  booktitle: NeurIPS
  url: https://arxiv.org/abs/2409.00729
Cohen-Wang, Chuang and Madry 2025:
  title: Learning to Attribute with Attention
  author: Cohen-Wang, B. and Chuang, Y.-S. and Madry, A.
  url: https://arxiv.org/abs/2504.13752
Edin et al. 2025:
  title: "GIM: Improved Interpretability for Large Language Models"
  author: >-
    Edin, J. and Csordás, R. and Ruotsalo, T. and Wu, Z. and Maistro, M. and Christensen, C. L. and Huang, J. and
    Maaløe, L.
  url: https://arxiv.org/abs/2505.17630
Enguehard 2023:
  title: "Sequential Integrated Gradients: a simple but effective method for explaining language models"
  author: Enguehard, J.
  url: https://arxiv.org/abs/2305.15853
Kamahi and Yaghoobzadeh 2024:
  title: Counterfactuals As a Means for Evaluating Faithfulness of Attribution Methods in Autoregressive Language Models
  author: Kamahi, S. and Yaghoobzadeh, Y.
  url: https://arxiv.org/abs/2408.11252
Klemen 2021:
  title: Perturbable text explanations
  author: Klemen, M.
  note: The code of a thesis at the University of Ljubljana
  url: https://github.com/matejklemen/pete
Li et al. 2025:
  title: >-
    Attributing Response to Context: A Jensen-Shannon Divergence Driven Mechanistic Study of Context Attribution in
    Retrieval-Augmented Generation
  author: Li, R. and Chen, C. and Hu, Y. and Gao, Y. and Wang, X. and Yilmaz, E.
  url: https://arxiv.org/abs/2505.16415
Liu, Kandpal and Raffel 2025:
  title: "AttriBoT: A Bag of Tricks for Efficiently Approximating Leave-One-Out Context Attribution"
  author: Liu, F. and Kandpal, N. and Raffel, C.
  booktitle: ICLR
  url: https://arxiv.org/abs/2411.15102
Lundberg and Lee 2017:
  title: A Unified Approach to Interpreting Model Predictions
  author: Lundberg, S. and Lee, S.-I.
  booktitle: NeurIPS
  url: https://arxiv.org/abs/1705.07874
Modarressi et al. 2023:
  title: "DecompX: Explaining Transformers Decisions by Propagating Token Decomposition"
  author: Modarressi, A. and Fayyaz, M. and Aghazadeh, E. and Yaghoobzadeh, Y. and Pilehvar, M. T.
  booktitle: ACL
  url: https://arxiv.org/abs/2306.02873
Pan et al. 2026:
  title: "Towards Long-Horizon Interpretability: Efficient and Faithful Multi-Token Attribution for Reasoning LLMs"
  author: Pan, W. and Liu, Z. and Wang, X. and Yu, H. and Jia, X.
  url: https://arxiv.org/abs/2602.01914
Ribeiro, Singh and Guestrin 2016:
  title: "“Why Should I Trust You?”: Explaining the Predictions of Any Classifier"
  author: Ribeiro, M. T. and Singh, S. and Guestrin, C.
  booktitle: KDD
  url: https://arxiv.org/abs/1602.04938
Robertson and Zaragoza 2009:
  title: "The Probabilistic Relevance Framework: BM25 and Beyond"
  author: Robertson, S. and Zaragoza, H.
  journal: Foundations and Trends in Information Retrieval
  url: https://doi.org/10.1561/1500000019
Shapley 1953:
  title: A Value for n-Person Games
  author: Shapley, L. S.
  booktitle: Contributions to the Theory of Games II
  url: https://doi.org/10.1515/9781400881970-018
Shrikumar, Greenside and Kundaje 2017:
  title: Learning Important Features Through Propagating Activation Differences
  author: Shrikumar, A. and Greenside, P. and Kundaje, A.
  booktitle: ICML
  url: https://arxiv.org/abs/1704.02685
Smilkov et al. 2017:
  title: "SmoothGrad: removing noise by adding noise"
  author: Smilkov, D. and Thorat, N. and Kim, B. and Viégas, F. and Wattenberg, M.
  url: https://arxiv.org/abs/1706.03825
Štrumbelj and Kononenko 2010:
  title: An Efficient Explanation of Individual Classifications using Game Theory
  author: Štrumbelj, E. and Kononenko, I.
  journal: Journal of Machine Learning Research
  url: https://www.jmlr.org/papers/v11/strumbelj10a.html
Sundararajan, Taly and Yan 2017:
  title: Axiomatic Attribution for Deep Networks
  author: Sundararajan, M. and Taly, A. and Yan, Q.
  booktitle: ICML
  url: https://arxiv.org/abs/1703.01365
Wang et al. 2025:
  title: "TracLLM: A Generic Framework for Attributing Long Context LLMs"
  author: Wang, Y. and Zou, W. and Geng, R. and Jia, J.
  booktitle: USENIX Security Symposium
  url: https://arxiv.org/abs/2506.04202
Wang, Geng, Chen and Jia 2025:
  title: "AttnTrace: Attention-based Context Traceback for Long-Context LLMs"
  author: Wang, Y. and Geng, R. and Chen, Y. and Jia, J.
  url: https://arxiv.org/abs/2508.03793
Yin and Neubig 2022:
  title: Interpreting Language Models with Contrastive Explanations
  author: Yin, K. and Neubig, G.
  url: https://arxiv.org/abs/2202.10419
